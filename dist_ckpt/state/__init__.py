"""State dicts and their leaves."""
