"""`opsagent eval`: investigates labelled cases, and compares each report with the answer."""
