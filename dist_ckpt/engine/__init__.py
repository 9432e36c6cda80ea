"""The steps of a save and of a load."""
