"""Finding how many samples a batch holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_SEQUENCES = (list, tuple)


def batch_size(batch: Any) -> int | None:
    """The first dimension of the outermost tensor, or the length of a list of texts or numbers."""
    # The commonest batch first, since this runs at every step.
    if type(batch) in _SEQUENCES and batch and (shape := getattr(batch[0], "shape", None)):
        return int(shape[0])
    level, length = [batch], None
    while level:
        deeper: list[Any] = []
        for item in level:
            if shape := getattr(item, "shape", None):
                return int(shape[0])
            if isinstance(item, Mapping):
                deeper.extend(item.values())
            elif isinstance(item, list | tuple):
                if item and all(isinstance(each, str | bytes | int | float) for each in item):
                    length = length or len(item)
                else:
                    deeper.extend(item)
        level = deeper
    return length
