import gc
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest
import servers
from yard import ROOT, Yard, require, wait_until


def pytest_configure():
    """Started with `&` or nohup, we would pass an ignored signal on to the commands under test."""
    # The commands then run this checkout, wherever the package was installed from.
    os.environ["PYTHONPATH"] = str(ROOT / ".links")
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_collection_finish():
    """Otherwise each search for open files, and each full collection, goes through all of torch."""
    gc.freeze()


@pytest.fixture(scope="session")
def server():
    """``server(kind)`` is shared within a test process. A test that crashes one starts its own."""
    running = {}
    with ExitStack() as stack:

        def get(kind):
            if kind not in running:
                running[kind] = stack.enter_context(servers.server_of(kind))
            return running[kind]

        yield get


@pytest.fixture(params=servers.KINDS)
def url(request, server, tmp_path):
    """An empty database of each kind."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/studies.db"
    return server(request.param).new_database()


@pytest.fixture
def yard(tmp_path):
    """The command, on its default storage."""
    with closing(Yard(tmp_path)) as made:
        yield made


@pytest.fixture
def any_yard(tmp_path, url):
    """The command, on each kind of database."""
    with closing(Yard(tmp_path, url)) as made:
        yield made


@pytest.fixture
def limited_mount(request, tmp_path):
    """Its parameter, if a test gives one, is the type that the mount goes by."""
    require(shutil.which("fusermount3") and os.access("/dev/fuse", os.W_OK), "FUSE")
    backing, point = tmp_path / "backing", tmp_path / "mount"
    backing.mkdir(), point.mkdir()
    words = [sys.executable, ROOT / "tests/support/limited_mount.py", backing, point]
    words += [request.param] if hasattr(request, "param") else []
    with subprocess.Popen(words) as server:
        try:
            wait_until(lambda: point.is_mount() or server.poll() is not None)
            assert point.is_mount()
            yield point
        finally:
            subprocess.run(["fusermount3", "-uz", point], check=False)
            server.kill()


def pytest_collection_modifyitems(items):
    """``make quick`` leaves out whatever starts the command or a server."""
    for item in items:
        needs = set(item.fixturenames)
        if "url" in needs and "sqlite" in item.callspec.params.values():
            needs.remove("server")
        if needs & {"yard", "any_yard", "server", "running_slurm"} or {"e2e", "gpu"} & {
            *item.path.relative_to(ROOT).parts
        }:
            item.add_marker(pytest.mark.slow)
