"""The SQLite store: past investigations, conversations, the alert queue and receipts."""
