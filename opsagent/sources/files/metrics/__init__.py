"""Metric files of any layout, turned into rates and gauges."""
