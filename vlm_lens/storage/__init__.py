"""Files that a kill can't damage, who owns an output, and checkpoints of unfinished work."""
