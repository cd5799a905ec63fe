"""Reads times from flags and from questions in English or Chinese.

`parse` has the public functions. `scanner` cuts text into `tokens` by the rules in `english` and
`chinese`, and joins them into phrases. `grammar` turns a phrase into a window.
"""
