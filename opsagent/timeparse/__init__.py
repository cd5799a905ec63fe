"""Reads times from flags and from questions in English or Chinese.

`parse` has the public functions. `spelling` corrects a text, and `scanner` cuts it into `tokens`
by the rules in `english`, `english_lengths` and `chinese`, and joins them into phrases. `grammar`
turns a phrase into a window. `roles` tells what a question says about each of its times, and
`question` chooses the window from that. `links` reads the range of a dashboard.
"""
