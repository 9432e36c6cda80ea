"""Stores, which move byte ranges, and the commit rule that is built on them."""
