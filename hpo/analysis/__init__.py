"""What a study has found: its results, advice, importance and ETA. Nothing here prints."""
