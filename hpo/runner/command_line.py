"""Taking secrets out of the command line that ``ps`` shows to every user of the host."""

import ctypes
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...storage.secrets import mask, remember_arguments


def hide_secrets(script_arguments: Sequence[str]) -> None:
    """Mask them in the arguments' own memory, which forks inherit. ``sys.argv`` is a copy."""
    remember_arguments(script_arguments)
    with suppress(OSError, ValueError):  # Only Linux has the file and the symbol.
        line = Path("/proc/self/cmdline").read_bytes()
        start = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "program_invocation_name")
        masked = b"\0".join(os.fsencode(mask(os.fsdecode(word))) for word in line.split(b"\0"))
        if masked != line and ctypes.string_at(start, len(line)) == line:
            size = len(line) - 1  # The last byte stays zero.
            ctypes.memmove(start, masked.ljust(size, b"\0"), size)
