"""optuna-dashboard and TensorBoard, served from threads of this process, behind a token.

With no child processes, there is nothing to leave behind and nobody to hand a password to.
"""

import copy
import errno
import hashlib
import hmac
import ipaddress
import json
import logging
import os
import re
import secrets
import socket
import threading
import uuid
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from optuna.artifacts import FileSystemArtifactStore
from optuna.artifacts.exceptions import ArtifactNotFound
from optuna.trial import FrozenTrial, TrialState

from ...storage import attrs, trial_folders
from ...storage.optuna_storage import Storage
from ...storage.queue import runners
from ...storage.rows import study_rows
from ...storage.sql.connection import Session
from ..errors import UsageError
from ..study.locator import StudyLocator

_PORTS_TO_TRY = 20
_TRIAL_FILES = {trial_folders.LOG: "text/plain", trial_folders.EPOCH_CSV: "text/csv"}


@contextmanager
def serving(
    locator: StudyLocator, host: str, port: int | None, tensorboard_port: int | None
) -> Iterator[tuple[list[str], list[str]]]:
    """Both answer until the block ends. It gives their addresses, and any warnings."""
    from werkzeug.serving import make_server

    # Both pages poll, which would print a line every few seconds.
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    logdir, token = locator.root, secrets.token_hex(24)
    if locator.study or len(locator.study_names()) == 1:
        logdir = locator.within_root(locator.settings and locator.settings.folder) or logdir
    addresses, warnings = [], []
    with (
        listen(host, port, usual=8080, flag="--port") as first,
        listen(host, tensorboard_port, usual=6006, flag="--tensorboard-port") as second,
        ExitStack() as stack,
    ):
        for listener, app in ((first, _optuna_app(locator)), (second, _tensorboard_app(logdir))):
            host, port = listener.getsockname()[:2]
            guarded = partial(_with_token, app, token)
            server = make_server(host, port, guarded, threaded=True, fd=listener.fileno())
            threading.Thread(target=server.serve_forever, args=(0.2,), daemon=True).start()
            stack.callback(server.shutdown)
            addresses.append(f"http://{f'[{host}]' if ':' in host else host}:{port}/?token={token}")
        if not ipaddress.ip_address(host).is_loopback:
            warnings.append("The token is sent unencrypted. An SSH tunnel to 127.0.0.1 is safer.")
        if not logdir.is_dir():
            empty = "The trials' files are not under this --dir, so TensorBoard will be empty."
            warnings.append(empty)
        yield addresses, warnings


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


def _with_token(app: Any, token: str, environ: Any, start_response: Any) -> Any:
    """Let in the requests that have the token, in their address or in the cookie that this sets."""
    from werkzeug.wrappers import Request, Response

    # A browser shares cookies between ports, so each token has a name of its own.
    cookie = f"trialyard-{hashlib.sha256(token.encode()).hexdigest()[:8]}"
    request = Request(environ)

    def is_token(given: str) -> bool:
        return hmac.compare_digest(given.encode(errors="replace"), token.encode())

    def setting_cookie(status: str, headers: list[Any], *rest: Any) -> Any:
        header = ("Set-Cookie", f"{cookie}={token}; Path=/; HttpOnly; SameSite=Lax")
        return start_response(status, [*headers, header], *rest)

    if is_token(request.args.get("token", "")):
        return app(environ, setting_cookie)
    # The browser also sends the cookie for a page that another port of this host served.
    is_own_page = request.headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin")
    is_navigation = request.headers.get("Sec-Fetch-Mode") == "navigate" and request.method == "GET"
    if (is_own_page or is_navigation) and is_token(request.cookies.get(cookie, "")):
        return app(environ, start_response)
    text = "Open the address that `trialyard dashboard` printed, with its ?token=.\n"
    return Response(text, status=403)(environ, start_response)


class _TrialFiles(FileSystemArtifactStore):
    """Each trial's log and CSV file, beside the files that users upload to ``DIR/artifacts``."""

    def __init__(self, locator: StudyLocator) -> None:
        self._locator, self._uploads = locator, locator.root / "artifacts"
        self._paths: dict[str, Path] = {}
        super().__init__(self._uploads)

    def listed_in(self, trial: FrozenTrial) -> FrozenTrial:
        """A copy of the trial, with the attributes by which Optuna lists its artifacts."""
        name = trial.user_attrs.get(attrs.DIR)
        if (folder := self._locator.within_root(name)) is None:
            return trial
        trial = copy.copy(trial)
        for file, kind in _TRIAL_FILES.items():
            if os.path.isfile(folder / file):  # noqa: PTH113, since Path's raises if it is denied
                id_ = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{name}/{file}"))
                self._paths[id_] = folder / file
                facts = {"artifact_id": id_, "filename": file, "mimetype": kind, "encoding": None}
                trial.system_attrs = trial.system_attrs | {f"artifacts:{id_}": json.dumps(facts)}
        return trial

    def open_reader(self, artifact_id: str) -> BinaryIO:
        path = self._paths.get(artifact_id)
        return path.open("rb") if path else super().open_reader(artifact_id)

    def write(self, artifact_id: str, content_body: BinaryIO) -> None:
        self._uploads.mkdir(parents=True, exist_ok=True)
        super().write(artifact_id, content_body)

    def remove(self, artifact_id: str) -> None:
        with suppress(ArtifactNotFound):  # It is a trial's own file, or on another host.
            super().remove(artifact_id)


class _StorageWithFiles(Storage):
    """Stored, the files' attributes would give ``trials_dataframe()`` two columns a trial."""

    def __init__(self, storage: Storage, files: _TrialFiles) -> None:
        vars(self).update(vars(storage))
        self._files = files

    def get_trial(self, trial_id: int) -> FrozenTrial:
        return self._files.listed_in(super().get_trial(trial_id))

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        return list(map(self._files.listed_in, super().get_all_trials(study_id, deepcopy, states)))


def _optuna_app(locator: StudyLocator) -> Any:
    import bottle
    from optuna_dashboard import wsgi

    files = _TrialFiles(locator)
    app: Any = wsgi(_StorageWithFiles(locator.opened, files), artifact_store=files)
    list_studies = app.match({"PATH_INFO": "/api/studies", "REQUEST_METHOD": "GET"})[0].callback

    def rename(study_id: int) -> Any:
        """In place. The stock route copies every trial, and deletes the original."""
        name = (bottle.request.json or {}).get("study_name")
        if not (isinstance(name, str) and 0 < len(name) <= study_rows.MAX_NAME_LENGTH):
            return bottle.HTTPResponse({"reason": "The new name is empty or too long."}, 400)
        try:
            if refusal := locator.write(lambda session: _rename(session, study_id, name)):
                return bottle.HTTPResponse({"reason": refusal}, 400)
        except KeyError:
            return bottle.HTTPResponse({"reason": "That study has been deleted."}, 404)
        studies = list_studies()["study_summaries"]
        return bottle.HTTPResponse(next(s for s in studies if s["study_id"] == study_id), 201)

    app.post("/api/studies/<study_id:int>/rename", callback=rename)
    return app


def _rename(session: Session, study_id: int, name: str) -> str | None:
    """Returns why it was refused."""
    key = study_rows.find_study(session, study_rows.name_of(session, study_id, lock=True))
    if key and runners.live_runners(session, key):
        return "The study is running. Stop it first: trialyard stop"
    return None if study_rows.rename(session, study_id, name) else "A study has that name already."


def _tensorboard_app(logdir: Path) -> Any:
    """With the loader that is a thread. The fast one is a child process with a port of its own."""
    from tensorboard import program
    from tensorboard.backend.application import TensorBoardWSGIApp
    from tensorboard.backend.event_processing.data_ingester import LocalDataIngester

    board = program.TensorBoard()
    board.configure(logdir=str(logdir))
    loader = LocalDataIngester(board.flags)
    loader.start()
    list_tensors = loader.data_provider.list_tensors

    def list_only_our_rows(*arguments: Any, plugin_name: str, **options: Any) -> Any:
        """The list of columns that another logger writes would replace that of every run."""
        runs = list_tensors(*arguments, plugin_name=plugin_name, **options)
        if plugin_name != "hparams":
            return runs
        ours = (run for run in runs if re.search(r"trial-\d+$", run))
        return {run: {t: v for t, v in runs[run].items() if "/session_" in t} for run in ours}

    loader.data_provider.list_tensors = list_only_our_rows
    parts = (board.plugin_loaders, loader.data_provider, board.assets_zip_provider)
    return TensorBoardWSGIApp(board.flags, *parts, loader.deprecated_multiplexer)
