import shutil
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import optuna
import psutil
import pytest
from servers import free_port

from trialyard.storage import Storage
from trialyard.storage.errors import StorageError, StudyGone
from trialyard.storage.sql import url as urls


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [
        ("postgres", "postgresql"),
        ("postgres", "postgres"),
    ],
)
def test_a_plain_url_picks_the_installed_driver(server, kind, scheme):
    url = f"{scheme}://{server(kind).new_database().partition('://')[2]}"
    with closing(Storage(url)) as storage:
        assert storage.get_all_studies() == []


@pytest.mark.parametrize(("scheme", "extra"), [("postgresql", "postgres"), ("mysql", "mysql")])
def test_a_missing_driver_names_the_extra(monkeypatch, scheme, extra):
    monkeypatch.setattr(urls, "find_spec", lambda name: None)
    with pytest.raises(StorageError, match=rf"\[{extra}\] extra"):
        Storage(f"{scheme}://127.0.0.1/x")


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter2@127.0.0.1:{port}/x",
        "postgresql://me@127.0.0.1:{port}/x?password=hunter2",
        "postgresql://me@127.0.0.1:{port}/x?sslpassword=hunter2&nonsense=1",
        "mysql://me:hunter2@127.0.0.1:{port}/x",
        "mysql://me@127.0.0.1:{port}/x?passwd=hunter2&nonsense=1",
        "postgresql://me:a@hunter2@127.0.0.1:{port}/x",
        "postgresql://me:hunter2@127.0.0.1:port/x",
        "postgresql:/me:hunter2@127.0.0.1/x",
        "oracle://me:hunter2@127.0.0.1/x",
    ],
)
def test_no_error_holds_the_password(url):
    with pytest.raises(StorageError) as caught:
        Storage(url.format(port=free_port()))
    error = caught.value
    assert "hunter2" not in str(error)
    assert error.__cause__ is None
    assert error.__context__ is None or error.__suppress_context__


def test_sqlite_uses_wal_except_on_a_network_file_system(tmp_path, monkeypatch):
    def journal():
        Storage(f"sqlite:///{tmp_path}/s.db").close()
        with closing(sqlite3.connect(tmp_path / "s.db")) as connection:
            return connection.execute("PRAGMA journal_mode").fetchone()[0]

    assert journal() == "wal"
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="ext4"),
        SimpleNamespace(mountpoint=str(tmp_path.resolve()), fstype="autofs"),
        SimpleNamespace(mountpoint=str(tmp_path.resolve()), fstype="nfs4"),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    with pytest.raises(StorageError, match=r"network file system \(nfs4\).*--single-host"):
        journal()
    monkeypatch.setenv("TRIALYARD_SINGLE_HOST", "1")
    assert journal() == "delete"
    monkeypatch.delenv("TRIALYARD_SINGLE_HOST")
    for kind in ("dvs", "virtiofs", "gfs2", "ocfs2", "fuse", "xfs"):
        mounts[-1].fstype = kind
        assert journal() == ("wal" if kind == "xfs" else "delete")


@pytest.mark.parametrize("is_made_again", [False, True])
def test_nothing_is_written_to_an_sqlite_file_that_was_deleted(tmp_path, is_made_again):
    url = f"sqlite:///{tmp_path}/runs/s.db"
    study = optuna.create_study(storage=Storage(url))
    shutil.rmtree(tmp_path / "runs")
    if is_made_again:
        Storage(url).close()
    with pytest.raises(StudyGone, match=r"s\.db was deleted"):
        study.set_user_attr("a", 1)
