"""The error that every command turns into one message and exit status 2."""


class UsageError(Exception):
    """Bad input. The message names the cause and the remedy."""
