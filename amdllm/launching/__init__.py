"""Running a command elsewhere: as a Ray job, a SkyPilot task or a Slurm job."""
