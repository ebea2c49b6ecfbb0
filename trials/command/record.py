"""Until `retry` no longer imports this name."""

from .curve import FILE_NAME as FILE_NAME
