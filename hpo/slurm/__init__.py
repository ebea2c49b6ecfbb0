"""Running a study as a Slurm job array."""
