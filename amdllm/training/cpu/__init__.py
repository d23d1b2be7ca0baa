"""What verl lacks to train without a GPU."""
