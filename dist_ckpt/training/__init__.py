"""What a training loop uses: the checkpoint manager and its run folder."""
