"""Pure planning: no I/O, no process group and no torch."""
