"""The files and logs that a trial writes are those of an undisturbed one, though it resumes."""

import gc
import logging
import os
import shutil
import subprocess
import tempfile
import time
import warnings
import weakref
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path

import pytest
from training import attempt

import trialyard
from trialyard.hpo.effects.files import hooked
from trialyard.trials.context import Interrupted

OPTIONS = {"direction": "minimize", "progress": False, "tensorboard": False, "csv": False}


def run_attempt(objective, root, stop_at_check=None):
    """Returns the objective's result, or ``None`` if it was interrupted."""
    (root := Path(root).absolute()).mkdir(exist_ok=True)
    with attempt(root, stop_at_check=stop_at_check), suppress(Interrupted):
        return objective(root)
    return None


def assert_resumes(objective, *stops):
    expected = run_attempt(objective, "whole")
    for check in stops:
        assert run_attempt(objective, "cut", check) is None
    assert run_attempt(objective, "cut") == expected


def train(epochs, each_epoch):
    with trialyard.observe(None, epochs=epochs, **OPTIONS) as run:
        for epoch in run.epochs():
            each_epoch(epoch)
            run.report(1.0)


def read_and_remove(file):
    text = file.read_text()
    file.unlink()
    return text


@pytest.mark.parametrize("is_dated", [False, True])
@pytest.mark.parametrize(
    "read", [Path.read_text, read_and_remove, lambda file: file.replace(f"{file}.old").read_text()]
)
@pytest.mark.parametrize("stops", [[4], [5], [8], [5, 2, 3]])
def test_the_code_after_a_loop_finds_that_loops_file(stops, read, is_dated):
    def objective(root):
        (folder := root / (str(time.time_ns()) if is_dated else "out")).mkdir(exist_ok=True)
        found = []
        for phase in range(3):
            with trialyard.observe(None, epochs=3, **OPTIONS) as run:
                for epoch in run.epochs():
                    if epoch == 1:
                        (folder / "best").write_text(f"phase {phase}")
                    run.report(1.0)
            found.append(read(folder / "best"))
        return found

    assert_resumes(objective, *stops)


@pytest.mark.parametrize("is_date", [False, True])
def test_a_file_that_the_loop_names_by_a_clocks_reading_is_found_again(is_date):
    def objective(root):
        date, seconds = datetime.now(), time.time()
        with trialyard.observe(None, epochs=3, **OPTIONS) as run:
            for epoch in run.epochs():
                if epoch == 1:
                    (root / (f"{date:%M%S.%f}" if is_date else f"{seconds}")).write_text("best")
                run.report(1.0)
        return (root / (f"{date:%M%S.%f}" if is_date else f"{seconds}")).read_text()

    assert_resumes(objective, 3)


def test_a_loop_without_checkpoints_starts_again_from_the_earlier_loops_file():
    def objective(root):
        train(2, lambda _: (root / "best").write_text("first"))
        found = (root / "best").read_text()
        with trialyard.observe(None, epochs=3, checkpoint=False, **OPTIONS) as run:
            for _ in run.epochs():
                (root / "best").write_text("second")
                run.report(1.0)
        return found

    assert_resumes(objective, 4)


def test_a_file_that_is_read_in_the_runs_block_is_as_the_last_epoch_left_it():
    def objective(root):
        found = []
        for phase in range(2):
            with trialyard.observe(None, epochs=3, **OPTIONS) as run:
                for epoch in run.epochs():
                    with suppress(FileNotFoundError):
                        read_and_remove(root / "best")
                    (root / "best").write_text(f"phase {phase}, epoch {epoch}")
                    run.report(1.0)
                found.append((root / "best").read_text())
        return found

    assert_resumes(objective, 5)


def test_weights_that_c_code_writes_and_reads_are_each_loops_own():
    # Not at the top, since the check of the bare wheel has no safetensors.
    import numpy as np
    from safetensors.numpy import load_file, save_file

    def objective(root):
        file, found = f"{root}/best.safetensors", []
        for phase in range(2):
            with trialyard.observe(None, epochs=3, **OPTIONS) as run:
                for _ in run.epochs():
                    save_file({"phase": np.full(1, phase)}, file)
                    run.report(1.0)
            found.append(load_file(file)["phase"].item())
        return found

    assert_resumes(objective, 5)


def test_safetensors_files_are_seen_though_no_variable_has_their_path():
    import numpy as np
    from safetensors.numpy import load_file, save_file

    def objective(root):
        found = []
        for phase in range(2):
            train(3, lambda _, n=phase: save_file({"n": np.full(1, n)}, root / "best.safetensors"))
            found.append(load_file(root / "best.safetensors")["n"].item())
        return found

    assert_resumes(objective, 5)


def test_weights_that_were_loaded_do_not_change_as_a_later_loops_file_is_put_back():
    import torch
    from safetensors.torch import load_file, save_file

    def objective(root):
        states = []
        for phase in range(2):
            weights = {"n": torch.full([1], phase)}
            train(3, lambda _, w=weights: save_file(w, root / "best.safetensors"))
            states.append(load_file(root / "best.safetensors"))
        return [state["n"].item() for state in states]

    assert_resumes(objective, 5)


@pytest.mark.parametrize("mode", ["a+", "r+"])
@pytest.mark.parametrize("stops", [[3], [2, 2]])
def test_a_log_that_the_set_up_truncates_gets_its_earlier_lines_back(stops, mode):
    def objective(root):
        (root / "log").touch()
        with (root / "log").open(mode) as log:
            log.truncate(0)
            print("epoch", file=log)
            train(5, lambda epoch: print(epoch, file=log))
        return (root / "log").read_text()

    assert_resumes(objective, *stops)


def test_only_a_file_that_a_later_loop_could_overwrite_is_copied():
    def objective(root):
        pretrained = str(root / "pretrained.pt")
        Path(pretrained).write_text("weights")
        os.utime(pretrained, (0, 0))
        train(2, lambda _: (root / "first").write_text(pretrained))
        Path(pretrained).read_text()
        train(2, lambda _: (root / "second").write_text(pretrained))
        return (root / "second").read_text()

    run_attempt(objective, "whole")
    assert not list(Path().rglob("resume-deleted"))


@pytest.mark.parametrize("stop", [3, 6])
def test_lines_that_set_ups_append_to_a_shared_log_are_there_once(stop):
    def objective(root):
        with (root / "log").open("a") as log:
            for phase in range(2):
                print("phase 1" if phase else "epoch,loss", file=log)
                train(4, lambda epoch: print(epoch, file=log))
        return (root / "log").read_text()

    expected = run_attempt(objective, "whole")
    Path("cut").mkdir()
    Path("cut/log").write_text("an earlier trial's\n")
    assert run_attempt(objective, "cut", stop) is None
    with Path("cut/log").open("a") as log:
        log.write("another trial's\n")
    found = run_attempt(objective, "cut")
    assert found.replace("another trial's\n", "") == f"an earlier trial's\n{expected}"
    assert "another" in found


def test_a_header_is_there_once_after_a_kill():
    def objective(root):
        def each_epoch(epoch):
            print(epoch, file=log)
            if epoch == 3 and not Path("killed").exists():
                shutil.copytree(root, "killed")  # Without what is still in a buffer.

        with (root / "log").open("a") as log:
            print("epoch,loss", file=log)
            with trialyard.observe(None, epochs=4, checkpoint_every=1, **OPTIONS) as run:
                for epoch in run.epochs():
                    each_epoch(epoch)
                    run.report(1.0)
        return (root / "log").read_text()

    Path("whole").mkdir()
    Path("whole/log").write_text("an earlier trial's\n")
    expected = run_attempt(objective, "whole")
    shutil.rmtree("whole")
    Path("killed").rename("whole")
    Path("killed").touch()
    assert run_attempt(objective, "whole") == expected


def test_a_set_up_that_returns_when_it_runs_again_loses_no_line():
    def objective(root):
        with (root / "log").open("a") as log:
            log.write("gave up\n" if gives_up else "header\n")
        return gives_up or train(4, lambda _: None)

    stock, gives_up = open, False
    run_attempt(objective, "cut", 3)
    gives_up = True
    run_attempt(objective, "cut")
    assert (Path("cut/log").read_text(), open) == ("header\ngave up\n", stock)


def test_a_set_ups_other_lines_are_written_at_once_each_time_that_it_runs():
    def objective(root):
        with (root / "log").open("a") as log:
            log.write("trial,event\n0,start\nstart\n")
        seen.append((root / "log").read_text())
        train(4, lambda _: None)

    seen = []
    run_attempt(objective, "cut", 3)
    run_attempt(objective, "cut")
    assert seen[1] == "trial,event\n" + "0,start\nstart\n" * 2


@pytest.mark.parametrize("mode", ["a", "w"])
@pytest.mark.parametrize("is_added_once", [False, True])
def test_a_handler_that_the_set_up_adds_writes_each_line_once(mode, is_added_once):
    def objective(root):
        logger = loggers[root.name]
        if not (is_added_once and logger.handlers):
            logger.addHandler(logging.FileHandler(root / "log", mode))
        train(4, lambda epoch: logger.warning(epoch))
        return (root / "log").read_text()

    loggers = {name: logging.getLogger(f"test_own_files.{name}") for name in ("whole", "cut")}
    try:
        assert_resumes(objective, 2, 2)
    finally:
        for logger in loggers.values():
            while logger.handlers:
                logger.handlers.pop().close()


def test_saving_a_log_does_not_count_as_the_trial_reading_it():
    def objective(root):
        with (root / "log").open("a") as log:
            train(2, lambda epoch: print(epoch, file=log))

    heard = []
    with hooked(lambda *access: heard.append(access), lambda stock, *a, **k: stock(*a, **k)):
        run_attempt(objective, "whole")
    assert [how for name, how in heard if name.endswith("/log")] == ["append"]


def test_the_studys_own_journals_are_not_taken_for_the_trials_files():
    with attempt(Path().absolute()) as context:
        (context.folder / "undo").mkdir()
        for folder in (context.folder.parent, context.folder / "undo", context.folder):
            (folder / "written-files.jsonl").write_text("{}")
    assert context.files.emptied == {str(context.folder / "written-files.jsonl")}


def copy_by_a_program(root):
    (root / "base").write_text("default\n")
    subprocess.run(["cp", root / "base", root / "config"], check=True)
    return root / "config"


def temporary_file(root):
    with tempfile.NamedTemporaryFile("w", dir=root, delete=False) as file:
        file.write("default\n")
    return Path(file.name)


def emptied_file(root):
    (root / "config").unlink(missing_ok=True)
    (root / "config").touch()
    return root / "config"


@pytest.mark.parametrize("make", [copy_by_a_program, temporary_file, emptied_file])
def test_what_a_set_up_appends_to_a_file_that_it_has_made_anew_can_be_read(make):
    def objective(root):
        with (path := make(root)).open("a") as file:
            file.write("tuned\n")
        seen.append(path.read_text())
        train(4, lambda _: None)

    seen = []
    assert_resumes(objective, 3)
    assert len(seen) == 3 and len(set(seen)) == 1


def test_a_log_that_the_set_up_empties_by_touching_it_gets_its_earlier_lines_back():
    def objective(root):
        with emptied_file(root).open("a") as log:
            print("epoch", file=log)
            train(4, lambda epoch: print(epoch, file=log))
        return (root / "config").read_text()

    assert_resumes(objective, 3)


@pytest.mark.parametrize("stops", [[4], [5], [8], [5, 4]])
def test_a_log_that_is_renamed_after_each_loop_has_that_loops_lines(stops):
    def objective(root):
        for fold in range(3):
            append_line(root / "log", "fold,epoch")
            train(3, partial(append_line, root / "log", fold))
            (root / "log").replace(root / f"fold-{fold}")
        return [(root / f"fold-{fold}").read_text() for fold in range(3)]

    def append_line(path, *words):
        with path.open("a") as file:
            print(*words, file=file)

    expected = run_attempt(objective, "whole")
    for check in stops:
        assert run_attempt(objective, "cut", check) is None
        for file in filter(Path.is_file, Path("cut").iterdir()):
            os.utime(file, (0, 0))  # As if the next attempt came later.
    assert run_attempt(objective, "cut") == expected


def test_a_link_that_each_set_up_moves_leads_to_no_other_trials_files():
    def objective(root):
        root.mkdir(exist_ok=True)
        Path("latest").unlink(missing_ok=True)
        Path("latest").symlink_to(root / "out")
        (root / "out").mkdir(exist_ok=True)
        (root / "out/name").write_text(root.name)
        train(4, lambda _: None)
        return (root / "out/name").read_text()

    run_attempt(objective, "first", 3)
    run_attempt(objective, "second")
    os.utime("second/out/name", (0, 0))
    assert run_attempt(objective, "first") == "first"


def test_a_log_whose_dated_folder_only_its_handler_knows_keeps_its_earlier_lines():
    def start_log(root):
        (folder := root / str(time.time_ns())).mkdir()
        logger.handlers.clear()
        logger.addHandler(logging.FileHandler(folder / "log"))
        handlers.append(weakref.ref(logger.handlers[0]))

    def objective(root):
        start_log(root)
        train(4, logger.warning)
        return Path(logger.handlers[0].baseFilename).read_text()

    logger, handlers = logging.getLogger("test_own_files.dated"), []
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        assert_resumes(objective, 3)
        logger.handlers.pop().close()
        gc.collect()
    assert [handler() for handler in handlers[:-1]] == [None, None]
