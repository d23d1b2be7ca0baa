"""What a node has: GPUs, masks and packages."""
