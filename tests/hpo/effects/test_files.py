"""Undoing a trial's writes, and keeping trials' files from a set-up that runs again."""

import os
import shutil
from pathlib import Path

import pytest

from trialyard.hpo.effects import files
from trialyard.hpo.effects.files import FileWatcher, KeptFiles, undo


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trial(number, write):
    watcher = FileWatcher(Path("runs/s"), number, ["shell.txt", "out", "exists"], [])
    with watcher.watching(number, Path(f"runs/s/trial-{number}")):
        write()
    return watcher


def append(text, name="log"):
    with Path(name).open("a") as file:
        file.write(text)


def test_undo_takes_back_one_trials_writes_and_leaves_the_others():
    Path("best").write_text("old")
    trial(0, lambda: (append("a"), Path("best").write_text("new"), Path("model").write_text("m")))
    assert trial(1, lambda: append("b")).shared(by_workers=True) is None
    assert "best" in trial(2, lambda: Path("best").write_text("c")).shared(by_workers=True)
    undo([Path("runs/s/trial-0"), Path("runs/s/trial-2")])
    assert (Path("log").read_text(), Path("best").read_text()) == ("b", "old")
    assert not Path("model").exists()


@pytest.mark.parametrize("is_resumed", [True, False])
@pytest.mark.parametrize(
    "reset",
    [
        lambda: Path("out/rows").write_text("header "),
        lambda: os.system("echo -n 'header ' > out/rows"),
        lambda: (shutil.rmtree("out"), Path("out").mkdir(), append("header ", "out/rows")),
        lambda: (Path("new").write_text("header "), Path("new").replace("out/rows")),
    ],
)
def test_a_set_up_starts_a_file_afresh_only_for_a_new_study(reset, is_resumed):
    Path("out").mkdir()
    reset()
    trial(0, lambda: append("row", "out/rows"))
    kept = KeptFiles([Path("runs/s")])
    reset()
    kept.end(put_back=is_resumed)
    assert Path("out/rows").read_text() == "header " + "row" * is_resumed


def test_a_cleared_folder_and_a_programs_file_in_a_named_folder_are_shared():
    Path("out").mkdir()
    trial(0, lambda: Path("out/0.pt").write_text("weights"))
    assert "0.pt" in trial(1, lambda: shutil.rmtree("out")).shared(by_workers=True)
    undo([Path("runs/s/trial-1")])
    assert Path("out/0.pt").read_text() == "weights"
    assert trial(2, lambda: os.system("echo 1 > out/2.pt")).shared(by_workers=True) is None
    assert "shell" in trial(3, lambda: os.system("echo 1 > out/shell.txt")).shared(by_workers=True)
    Path("shell.txt").write_text("header\n")
    assert trial(4, lambda: os.system("echo 1 >> shell.txt")).shared(by_workers=True) is None
    assert trial(5, lambda: os.system("seq 100 > shell.txt")).shared(by_workers=True)


@pytest.mark.parametrize(
    ("theirs", "ours"), [("n,top5", "n,top5"), ("n,top5", "n,top"), ("0,1", "0,1"), ("go", "go")]
)
def test_a_second_header_is_found_and_an_undone_log_is_new_again(theirs, ours):
    def overtaken():
        if not (pid := os.fork()):
            files._listeners.clear()
            trial(0, lambda: append(f"{theirs}\n0\n"))
            os._exit(0)
        os.waitpid(pid, 0)
        append(f"{ours}\n1\n")

    late = trial(1, overtaken)
    assert ("header" in str(late.shared(by_workers=True))) == (ours == "n,top5")
    assert trial(2, lambda: append(f"{theirs}\n2\n")).shared(by_workers=True) is None
    undo(Path("runs/s").glob("trial-*"))
    assert not Path("log").exists()
