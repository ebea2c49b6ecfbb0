import os

import pytest

from trialyard.storage.files import atomic_write


def test_a_write_that_fails_leaves_the_old_file_and_no_draft(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write("new")
        raise KeyboardInterrupt
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(path, "old")]


def test_a_private_file_is_private_from_its_first_byte_without_chmod(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "chmod")
    monkeypatch.delattr(os, "fchmod")
    with atomic_write(tmp_path / "file", private=True) as file:
        assert os.fstat(file.fileno()).st_mode & 0o077 == 0
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600


def test_only_the_latest_writer_that_keeps_its_file_open_is_read(tmp_path):
    path = tmp_path / "file"
    with atomic_write(path, keep_open=True) as first:
        first.write("a")
    with atomic_write(path, keep_open=True) as second:
        second.write("b")
    with first, second:
        first.write("lost")
        second.write("c")
    assert path.read_text() == "bc"
