"""A study as the commands see it: finding it, joining it, its settings and its results."""
