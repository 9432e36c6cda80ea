"""How a save becomes the checkpoint at its location, atomically."""
