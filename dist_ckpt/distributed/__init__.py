"""Agreement between processes."""
