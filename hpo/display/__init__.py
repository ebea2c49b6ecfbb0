"""What a study looks like on a terminal and in a log."""
