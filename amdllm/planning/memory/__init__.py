"""What a job will hold on each GPU, and the settings with which it fits."""
