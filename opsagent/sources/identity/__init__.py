"""One identity for a service, however each family of metrics and each log stream spells it."""
