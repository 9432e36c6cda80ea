"""What the command does, without a terminal. This module needs no torch, so that help is quick."""

from datetime import timedelta

import dist_ckpt.errors as errors  # A from-import would load the whole API to look for it.
from dist_ckpt import __version__

__all__ = ["PATIENCE", "__version__", "errors"]

# A rank may wait for as long as another one writes.
PATIENCE = timedelta(days=7)
