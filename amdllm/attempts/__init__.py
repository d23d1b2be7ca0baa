"""One start of a trainer, of whichever kind: its driver process, and the way of its events to the command."""
