"""Lets a test see that two workers are at work. Under plain python it does nothing."""

import os
import time
from pathlib import Path


def meet():
    Path(f"worker-{os.getpid()}").touch()
    while os.environ.get("MEET") and len(list(Path().glob("worker-*"))) < 2:
        time.sleep(0.01)
