"""A real terminal for the tests: one pane on a tmux server of its own."""

import os
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from yard import require


class Pane:
    def __init__(self, command, *, cwd, columns=80, rows=24, env=None):
        require(shutil.which("tmux"), "tmux")
        self._folder = tempfile.TemporaryDirectory()  # A socket's path must be short.
        self._env = {k: v for k, v in (env or os.environ).items() if k not in ("TMUX", "NO_COLOR")}
        self._env["LC_ALL"] = "C.UTF-8"
        script = f"trap : INT; {shlex.join(map(str, command))}; echo exit status $?; exec cat"
        size = ("-x", str(columns), "-y", str(rows))
        self._tmux("new-session", "-d", *size, "-c", str(cwd), "sh", "-c", script)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._tmux("kill-server")
        self._folder.cleanup()

    def text(self, *flags):
        """The screen, and all that has scrolled off it."""
        return self._tmux("capture-pane", "-p", "-S", "-", *flags)

    def wait_for(self, *texts, timeout=180):
        deadline = time.monotonic() + timeout
        while True:
            screen = self.text()
            if all(text in screen for text in texts):
                return screen
            assert "exit status" not in screen and time.monotonic() < deadline, screen
            time.sleep(0.05)

    def press(self, key):
        self._tmux("send-keys", key)

    def resize(self, columns, rows):
        self._tmux("resize-window", "-x", str(columns), "-y", str(rows))

    def state(self, name):
        return self._tmux("display-message", "-p", f"#{{{name}}}").strip()

    def _tmux(self, *arguments):
        command = [
            "tmux",
            "-u",
            "-f",
            os.devnull,
            "-S",
            Path(self._folder.name, "tmux"),
            *arguments,
        ]
        return subprocess.check_output(command, env=self._env, encoding="utf-8")
