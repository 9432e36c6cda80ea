"""Checkpoints on the hosts' own disks, each of whose files is copied to other hosts."""
