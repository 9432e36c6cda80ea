"""Saves that go on in the background: a snapshot, then the synchronous write path."""
