"""Text that only grows, kept so that saving it costs the same at any length."""

from __future__ import annotations

from collections.abc import Sequence

BLOCK_LENGTH = 1 << 16


class TextLog:
    """A full block never changes, and the checkpoint store writes each such block only once."""

    def __init__(self, blocks: str | Sequence[str] = "") -> None:
        self._full: list[str] = []
        self._last = ""
        for block in [blocks] if isinstance(blocks, str) else blocks:
            self.append(block)

    def append(self, text: str) -> None:
        self._last += text
        if len(self._last) >= BLOCK_LENGTH:
            self._full.append(self._last)
            self._last = ""

    def blocks(self) -> list[str]:
        return [*self._full, self._last]

    def text(self) -> str:
        return "".join(self.blocks())
