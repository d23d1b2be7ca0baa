"""Starting, joining and leaving a Ray cluster."""
