"""What a trial shows and records."""

from .base import Observer, Progress

__all__ = ["Observer", "Progress"]
