"""``doctor``: the checks of what a long study depends on."""
