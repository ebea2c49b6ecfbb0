"""The study's ETA. A single trial's is in ``trials/trial_eta.py``."""
