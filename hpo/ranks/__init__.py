"""Several processes for one trial. The worker is rank 0, and starts and leads the others."""
