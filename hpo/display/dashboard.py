"""optuna-dashboard and TensorBoard, served from threads of this process.

With no child processes, there is nothing to leave behind and nobody to hand a password to.
"""

from __future__ import annotations

import errno
import importlib.util
import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from optuna.storages import BaseStorage

from ..errors import UsageError

_PORTS_TO_TRY = 20


def require_optuna_dashboard() -> None:
    if importlib.util.find_spec("optuna_dashboard") is None:
        raise UsageError(
            "optuna-dashboard is not installed. It comes with trialyard's `dashboard` extra, "
            "or with: pip install optuna-dashboard"
        )


def listen(host: str, port: int | None, *, usual: int, flag: str) -> socket.socket:
    """Take the port that was asked for or, if none was, the first free one from the usual."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise UsageError(f"--host {host!r} is no known address ({error}). Try 127.0.0.1.") from None
    candidates = range(usual, usual + _PORTS_TO_TRY) if port is None else [port]
    for candidate in candidates:
        try:
            return socket.create_server((address[0], candidate), family=family)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise UsageError(
                    f"Can't listen on {host}, port {candidate}: {os.strerror(error.errno or 0)}. "
                    f"Choose another --host or {flag}."
                ) from None
    taken = f"Ports {usual} to {candidates[-1]} are" if port is None else f"Port {port} is"
    raise UsageError(
        f"{taken} in use on {host}. Choose another with {flag}; 0 takes any free port."
    )


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


def optuna_dashboard_app(storage: BaseStorage, artifacts: Path) -> Any:
    from optuna.artifacts import FileSystemArtifactStore
    from optuna_dashboard import wsgi  # type: ignore[import-untyped, unused-ignore]

    return wsgi(storage, artifact_store=FileSystemArtifactStore(artifacts))


def tensorboard_app(logdir: Path) -> Any:
    from tensorboard import program

    apps = []

    class KeepTheApp(program.TensorBoardServer):  # type: ignore[misc]
        """TensorBoard hands its application only to a server; this one keeps it for ours."""

        def __init__(self, app: Any, flags: object) -> None:
            apps.append(app)

        def serve_forever(self) -> None:
            pass

        def get_url(self) -> str:
            return ""

    board = program.TensorBoard(server_class=KeepTheApp)
    # The fast loader is a child process with a port of its own, which --host would not govern.
    board.configure(logdir=str(logdir), load_fast="false")
    board.launch()
    return apps[0]


@contextmanager
def serving(apps: dict[socket.socket, Any]) -> Iterator[None]:
    """Answer on each listening socket with its WSGI application, until the block ends."""
    from werkzeug.serving import make_server

    # Both pages poll, which would print a line every few seconds.
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with ExitStack() as stack:
        for listener, app in apps.items():
            host, port = listener.getsockname()[:2]
            server = make_server(host, port, app, threaded=True, fd=listener.fileno())
            threading.Thread(target=server.serve_forever, args=(0.2,), daemon=True).start()
            stack.callback(server.shutdown)
        yield
