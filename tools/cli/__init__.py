"""The `dist-ckpt` command: its arguments, output and exit codes. `ops` does the work."""

from .commands import app, main

__all__ = ["app", "main"]
