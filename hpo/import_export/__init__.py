"""Trials as text: what ``export`` writes and ``enqueue`` reads."""
