"""The operations: save, load, and the functions that run on one rank."""
