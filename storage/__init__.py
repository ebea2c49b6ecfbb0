"""The database and the trial folders."""
