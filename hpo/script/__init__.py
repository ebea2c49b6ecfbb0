"""Running the user's script, and intercepting its study at the first ``optimize``."""
