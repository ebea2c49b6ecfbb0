"""Compiles nvml_stand_in.c, for child processes whose real pynvml then loads it."""

import functools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from yard import require


@functools.cache
def _library_folder():
    folder = tempfile.TemporaryDirectory(prefix="nvml-")
    library, source = Path(folder.name, "libnvidia-ml.so.1"), Path(__file__).with_suffix(".c")
    soname = f"-Wl,-soname,{library.name}"
    subprocess.run(["cc", "-shared", "-fPIC", soname, "-o", library, source], check=True)
    return folder


def nvml_environment(gpus):
    """The variables under which a child sees these devices; the C file explains the letters."""
    require(sys.platform == "linux" and shutil.which("cc"), "a C compiler for Linux")
    return {"LD_LIBRARY_PATH": _library_folder().name, "STAND_IN_GPUS": gpus}


def uuid_of(index, instance=0):
    return f"{'MIG' if instance else 'GPU'}-{index:08d}-aaaa-bbbb-cccc-{instance:012d}"
