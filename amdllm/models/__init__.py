"""Model folders: found, patched or made on the spot."""
