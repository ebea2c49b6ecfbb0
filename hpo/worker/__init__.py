"""The process that loads the user's file and runs its trials."""
