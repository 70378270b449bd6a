"""Records and checkpoints, the names under which work is found again, and safe writing."""
