"""The application: storefront calls orders, which has a database and calls inventory.

It is instrumented under OpenTelemetry's names, and imports nothing from outside this folder but
prometheus_client.
"""
