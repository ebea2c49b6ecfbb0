"""Running any program as a trial."""

from .driver import run_command

__all__ = ["run_command"]
