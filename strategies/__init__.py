"""The built-in strategies. They register through entry points, as a third party's do."""
