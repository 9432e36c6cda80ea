"""What the readers of other libraries' files share."""
