import contextlib
import io
import os

from trialyard.observers.text_log import Tee


def test_it_copies_to_both_and_never_closes_the_console(tmp_path):
    console, path = io.StringIO(), tmp_path / "new" / "train.log"
    for word in ("one", "twö"):
        with Tee(path, console) as tee, contextlib.redirect_stdout(tee):
            print(word)
            assert path.read_text("utf-8").endswith(f"{word}\n")
            assert not tee.isatty()
    print("later", file=tee, flush=True)
    assert (console.getvalue(), path.read_text("utf-8")) == ("one\ntwö\nlater\n", "one\ntwö\n")


def test_the_file_outlives_a_broken_pipe(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with io.TextIOWrapper(io.FileIO(writer, "w")) as console, Tee(tmp_path / "log", console) as tee:
        print("kept", file=tee, flush=True)
    assert (tmp_path / "log").read_text() == "kept\n"


def test_without_a_path_it_writes_to_the_console_only():
    with Tee(None, console := io.StringIO()) as tee:
        print("seen", file=tee, flush=True)
    assert console.getvalue() == "seen\n"


def test_flush_reaches_the_disk(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_size))
    with Tee(tmp_path / "log", io.StringIO()) as tee:
        tee.write("half")
        tee.flush()
        assert synced == [4]
