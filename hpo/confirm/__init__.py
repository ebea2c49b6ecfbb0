"""``confirm``: training the best settings again on fresh seeds."""
