"""From log lines to levels, events and message templates."""
