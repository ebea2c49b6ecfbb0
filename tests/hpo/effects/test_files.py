"""Undoing a trial's writes, and keeping trials' files from a set-up that runs again."""

import os
import pickle
import shutil
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import optuna
import pytest

from trialyard.hpo.effects import files
from trialyard.hpo.effects.files import FileWatcher
from trialyard.hpo.effects.kept_files import KeptFiles
from trialyard.hpo.effects.undo import order_appends, undo
from trialyard.storage import Storage


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trial(number, write):
    watcher = FileWatcher(Path("runs/s"), number, ["shell.txt", "out", "exists", "log"], [])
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


def test_a_model_that_a_library_saves_from_c_is_seen_under_any_name(tmp_path_factory, monkeypatch):
    def booster():  # The trial is the first to import it.
        return __import__("xgboost").Booster()

    ((libraries := tmp_path_factory.mktemp("site-packages")) / "xgboost.py").write_text(
        "import os\nclass Booster:\n  def save_model(self, fname): os.system(f'date > {fname}')"
    )
    monkeypatch.syspath_prepend(libraries)
    monkeypatch.setitem(sys.modules, "xgboost", None)  # So that it is removed afterwards.
    del sys.modules["xgboost"]
    assert trial(0, lambda: booster().save_model("fold1.json")).shared(by_workers=True) is None
    second = trial(1, lambda: booster().save_model(fname="fold1.json"))
    assert "fold1.json" in second.shared(by_workers=True)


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


def test_folders_are_undone_and_a_trial_that_starts_again_may_make_its_own_again():
    def make():
        Path("out/0").mkdir(parents=True)
        Path("out/0/params").open("x").close()

    trial(0, make)
    undo([Path("runs/s/trial-0")])
    assert not Path("out").exists()
    trial(0, lambda: (Path("own").mkdir(), os.system("echo 1 > own/weights")))
    trial(0, lambda: Path("own").mkdir())
    assert files.written_files(Path("runs/s")) == {Path("own/weights").absolute()}
    with pytest.raises(FileExistsError):
        trial(1, lambda: Path("own").mkdir())


def test_an_error_or_a_half_written_file_shows_that_trials_have_met():
    alone = trial(0, lambda: Path("log").write_text("half"))
    for error in ("FileExistsError: 'tmp'", "OSError: [Errno 98] Address already in use"):
        assert error[-9:] in alone.shared(by_workers=True, error=error)
    assert alone.shared(by_workers=True, error="EOFError") is None
    reader = trial(1, Path("log").read_text)
    assert reader.shared(by_workers=True) is None
    assert "read log while" in reader.shared(by_workers=True, error="EOFError")
    append(" and the rest")
    assert "read log while" in reader.shared(by_workers=True)


def test_temporary_files_are_not_shared_and_a_log_that_trials_read_is():
    Path("out").mkdir()
    for number in (0, 1):
        watcher = trial(number, lambda: tempfile.TemporaryFile(dir="out").close())
        assert watcher.shared(by_workers=True) is None
    first, second = (trial(n, lambda: (append("a"), Path("log").read_text())) for n in (2, 3))
    assert first.shared(by_workers=True) is None
    assert "read log" in second.shared(by_workers=True)


def test_the_studys_database_is_no_trials_file():
    Path("out").mkdir()
    with closing(Storage("sqlite:///out/study.db")) as storage:
        trial(0, lambda: optuna.create_study(storage=storage) and Path("out/0").write_text("w"))
    assert files.written_files(Path("runs/s")) == {Path("out/0").absolute()}


@pytest.mark.parametrize(
    ("writes", "ordered"),
    [
        ([(1, "1,a\n"), (0, "n,top-5\n0,a\n")], "n,top-5\n1,a\n0,a\n"),
        ([(1, "n,loss\n1,a\n"), (0, "0,a\n")], "n,loss\n1,a\n0,a\n"),
        ([(1, "1,"), (0, "0,a\n"), (1, "a\n")], "0,a\n1,a\n"),
        ([(1, "epoch 1\n"), (0, "well, done\n")], "epoch 1\nwell, done\n"),
    ],
)
def test_a_late_header_and_a_cut_row_are_mended_and_any_other_log_stays(writes, ordered):
    for number, text in writes:
        trial(number, partial(append, text))
    append("the script's own")
    order_appends(Path("runs/s"), range(2))
    assert Path("log").read_text() == f"{ordered}the script's own"


def test_a_later_attempt_may_make_a_folder_within_the_trials_own_again_but_only_once():
    def make():
        (folder := Path("runs/s/trial-0/models")).mkdir(parents=True)
        with pytest.raises(FileExistsError):
            folder.mkdir()

    trial(0, make)
    trial(0, make)


def test_a_log_of_pickles_is_never_taken_for_text_with_a_header():
    rows = [{"a,b": 1.0, "\n": number} for number in range(3)]

    def add(row):
        with Path("log").open("ab") as file:
            pickle.dump(row, file)

    for row in rows:
        trial(row["\n"], partial(add, row))
    order_appends(Path("runs/s"), range(3))
    with Path("log").open("rb") as file:
        assert [pickle.load(file) for _ in rows] == rows
