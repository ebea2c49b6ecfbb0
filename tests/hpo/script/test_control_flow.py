"""The script's own control flow: its ends, exceptions, handlers and seeds, and `-m`."""

import json
import logging
import os
import signal

import optuna
import pytest
from tuning import script, the_warning, warnings_of
from yard import COMMAND, wait_until

from trialyard.hpo import CurveSampler
from trialyard.hpo.slurm.batch_script import _run_words
from trialyard.hpo.study.config import RunnerConfig, Target
from trialyard.hpo.worker.samplers import seed_from
from trialyard.storage.optuna_private import default_log_handler

ENDLESS = """
import signal
{}
seen = []
def objective(trial):
    seen.append(trial.number)
    if trial.number == 2:
        Path("going").touch()
    return draw(trial)
study = optuna.create_study()
try:
    study.optimize(objective)
    print("returned", 0 in seen)
except KeyboardInterrupt:
    print("raised", 0 in seen)
"""


@pytest.mark.parametrize(
    ("how", "handler", "out"),
    [
        ("ctrl-c", "", "raised True\n"),
        ("ctrl-c", "signal.signal(signal.SIGINT, lambda *_: study.stop())", "returned True\n"),
        ("stop --now", "", "returned True\n"),
    ],
)
def test_a_study_with_no_limit_ends_by_hand_and_the_script_goes_on(yard, how, handler, out):
    script(yard, ENDLESS.format(handler))
    runner = yard.start("run", "tune.py")
    wait_until((yard.dir / "going").exists)
    runner.send_signal(signal.SIGINT) if how == "ctrl-c" else yard(*how.split())
    assert (runner.finish().out, warnings_of(runner)) == (out, [])


def test_ctrl_c_reaches_the_script_although_its_trial_never_looks_up(yard):
    script(yard, ENDLESS.replace(".touch()", ".touch(); until(lambda: False)").format(""))
    runner = yard.start("run", "tune.py", "--grace", 1)
    wait_until((yard.dir / "going").exists)
    runner.send_signal(signal.SIGINT)
    assert runner.finish().out == "raised True\n"
    assert yard.trials()[2].state.name == "WAITING"


def test_a_study_with_a_limit_is_resumed_after_ctrl_c_and_stop_ends_its_script(yard):
    script(yard, ENDLESS.format(""))
    runner = yard.start("run", "tune.py", "--trials", 10**6)
    wait_until((yard.dir / "going").exists)
    runner.send_signal(signal.SIGINT)
    assert runner.finish().out == "raised True\n"
    again = yard.start("run", "tune.py", "--trials", 10**6)
    wait_until(lambda: "Study 'tune':" in again.err and yard.json("status")["workers"])
    yard("stop")
    assert again.finish().out == ""


def test_a_callbacks_exception_comes_out_of_optimize(yard):
    script(
        yard,
        """
        class Enough(Exception): pass
        def stop(study, trial):
            if trial.number >= 2: raise (Enough if len(sys.argv) == 1 else KeyError)("now")
        study = optuna.create_study()
        try: study.optimize(meet, n_trials=1000, callbacks=[stop])
        except Enough as error: print(error, {trial.state.name for trial in study.trials})
        """,
    )
    done = yard("run", "tune.py", "--workers", 2)
    assert (done.out, warnings_of(done)) == ("now {'COMPLETE'}\n", [])
    assert "KeyError: 'now'" in yard("run", "tune.py", "--", "other", code=1).err


def test_handlers_for_signals_and_logs_and_a_later_optimize(yard):
    script(
        yard,
        """
        import logging, signal
        signal.signal(signal.SIGTERM, mine := lambda *_: None)
        optuna.logging.get_logger("optuna").addHandler(logging.FileHandler("search.log", "w"))
        study = optuna.create_study()
        study.optimize(meet, n_trials=3)
        print(signal.getsignal(signal.SIGTERM) is mine)
        for _ in range(2): study.optimize(draw, n_trials=1)
        print(Path("search.log").read_text().count("finished with value"), len(study.trials))
        """,
    )
    done = yard("run", "tune.py", "--workers", 2)
    assert (done.out, warnings_of(done)) == ("True\n5 5\n", [])
    assert "finished with value" not in done.err + yard("logs", 0).out


@pytest.mark.parametrize("workers", [1, 2])
def test_an_objectives_exception_that_the_script_waits_for_leaves_optimize(yard, workers):
    script(
        yard,
        """
        def objective(trial):
            if trial.number < 2: raise (KeyError, OverflowError)[trial.number]("now")
            return draw(trial)
        try: optuna.create_study().optimize(objective, n_trials=9)
        except OverflowError as error: print(error)
        """,
    )
    assert yard("run", "tune.py", "--workers", workers).out == "now\n"
    assert [trial.state.name for trial in yard.trials()][:2] == ["FAIL", "FAIL"]


def test_a_script_that_seeds_its_sampler_repeats(yard):
    script(
        yard,
        """
        import random
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=7))
        study.optimize(lambda trial: draw(trial) + random.random(), n_trials=2)
        print([trial.value for trial in study.trials])
        """,
    )
    first, second = (yard("run", "tune.py", "--isolate", "--dir", name).out for name in "ab")
    assert first == second
    assert len(set(json.loads(first))) == 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["TPE", "Random", "NSGAII", "QMC", "Curve"])
def test_a_samplers_seed_is_found(name):
    kind = CurveSampler if name == "Curve" else getattr(optuna.samplers, f"{name}Sampler")
    assert seed_from(kind(seed=1)) == seed_from(kind(seed=1)) != seed_from(kind(seed=2))
    assert (unseeded := seed_from(kind())) is None or unseeded != seed_from(kind())


def test_optunas_default_log_handler_is_found():
    assert default_log_handler() in logging.getLogger("optuna").handlers


def test_a_module_runs_as_under_python_m(yard, monkeypatch):
    yard.write("pkg/__init__.py", "HIGH = 3")
    yard.write(
        "pkg/inner/tune.py",
        """
        import optuna
        from .. import HIGH
        def objective(trial): return trial.suggest_int("n", HIGH, HIGH)
        if __name__ == "__main__":
            (study := optuna.create_study()).optimize(objective, n_trials=1)
            print(study.best_value, __spec__.name)
        """,
    )
    assert yard("run", "-m", "pkg.inner.tune").out == yard.python("-m", "pkg.inner.tune").out
    assert "Trial 0: 3.0" in yard("replay", "-m", "pkg.inner.tune:objective").out
    assert "write -m pkg.inner.tune" in yard("run", "pkg/inner/tune.py", code=2).err
    assert "__main__.py" in yard("run", "-m", "pkg", code=2).err
    assert "'pkg.nope'" in yard("run", "-m", "pkg.nope", code=2).err
    yard.write("pkg/__main__.py", "")
    monkeypatch.chdir(yard.dir)
    options = RunnerConfig(target=Target.parse("pkg", is_module=True), root=yard.dir)
    assert (options.target.stem, next(_run_words(options))) == (
        "pkg",
        ["run", "-m", "pkg.__main__"],
    )


def test_closed_streams_a_refused_write_and_a_thread_that_outlasts_optimize(yard):
    script(
        yard,
        """
        import sqlite3, threading
        def objective(trial):
            print("training")
            sys.stdout.close()
            if trial.number == 0:
                upload = lambda: until(Path("ended").exists) or Path("uploaded").touch()
                threading.Thread(target=upload).start()
                sqlite3.connect("runs/studies.db", timeout=60).execute(
                    "CREATE TRIGGER no BEFORE INSERT ON trial_values WHEN NEW.value = 0 "
                    "BEGIN SELECT RAISE(ABORT, 'no zeros'); END"
                )
            return trial.number
        optuna.create_study().optimize(objective, n_trials=2)
        print("after")
        Path("ended").touch()
        sys.exit(3)
        """,
    )
    done = yard("run", "tune.py", "--isolate", code=3)
    assert (done.out, (yard.dir / "uploaded").exists()) == ("after\n", True)
    refused, *others = yard.trials()
    assert [trial.value for trial in others] == [1, 2]
    assert "no zeros" in refused.user_attrs["yard:error"]
    assert "Should not reach" not in done.err


def test_the_summary_goes_to_stderr_if_stdout_is_full(yard):
    script(yard, "objective = draw")
    shell = ["sh", "-c", '"$@" > /dev/full', "sh", *COMMAND]
    done = yard("run", "tune.py", "--direction", "minimize", "--trials", 1, program=shell)
    assert "stdout cannot be written" in the_warning(done)
    assert "Best trials" in done.err


def test_two_workers_that_raise_at_once_both_get_their_answer(yard):
    script(
        yard,
        """
        def objective(trial): raise OverflowError(meet(trial))
        try: optuna.create_study().optimize(objective, n_trials=9)
        except OverflowError: print("caught")
        """,
    )
    assert yard("run", "tune.py", "--workers", 2).out == "caught\n"


@pytest.mark.parametrize(
    "body",
    [
        "os.kill(os.getpid(), 9)",
        "optuna.create_study().optimize(draw, 9, callbacks=[lambda *_: os.kill(os.getpid(), 9)])",
    ],
)
def test_a_kill_of_the_scripts_process_gives_the_status_that_python_would(yard, body):
    script(yard, body)
    words = ("run", "tune.py", "--workers", 2, "--grace", 1)
    assert "process died by SIGKILL" in yard(*words, code=137).err


def test_a_sent_objective_sees_the_settings_of_its_modules(yard):
    yard.write("early.py", "RATE = 7\ndef rate(): return RATE")
    yard.write("late.py", "BATCH = 7")
    yard.write("data/__init__.py", "")
    sets = """
        import dataclasses, threading
        with open("loads", "a") as file: file.write("once")
        lock = threading.Lock()
        @dataclasses.dataclass
        class Rows: pass
        """
    yard.write("data/sets.py", sets)
    script(
        yard,
        """
        import pickle, threading, early, late
        from data.sets import Rows
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        late.BATCH = 10
        def objective(trial):
            import late
            pickle.loads(pickle.dumps(Rows()))
            early.RATE = trial.number
            return early.rate() + late.BATCH
        (study := optuna.create_study()).optimize(objective, n_trials=2)
        print([trial.value for trial in study.trials])
        """,
    )
    done = yard("run", "tune.py", "--workers", 2, "--independent")
    assert (done.out, "one at a time" in done.err) == ("[10.0, 11.0]\n", False)
    assert (yard.dir / "loads").read_text() == "once"


def test_a_sent_objective_has_the_set_ups_settings_of_libraries(yard):
    body = """
        import numpy, sklearn, threading, warnings
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        sklearn.set_config(transform_output="pandas"), numpy.seterr(divide="raise")
        warnings.filterwarnings("error", "mine")
        warnings.filterwarnings("ignore", "mine too")
        def objective(trial):
            trial.set_user_attr("seen", [sklearn.get_config()["transform_output"], os.getpid()])
            warnings.warn("mine too")
            try:
                warnings.warn("mine")
            except UserWarning:
                return int(numpy.geterr()["divide"] == "raise")
        import os
        (study := optuna.create_study()).optimize(objective, n_trials=1)
        output, pid = study.best_trial.user_attrs["seen"]
        print(study.best_value, output, pid == os.getpid())
    """
    script(yard, body)
    assert yard("run", "tune.py", "--workers", 2).out == "1.0 pandas False\n"


def test_a_list_of_the_trials_and_one_of_a_callback_stay_in_step(yard):
    script(
        yard,
        """
        numbers, values = [], []
        def objective(trial):
            numbers.append(trial.number)
            return trial.number
        def note(study, trial):
            values.append(int(trial.value))
        optuna.create_study().optimize(objective, n_trials=4, callbacks=[note])
        print(numbers, values)
        """,
    )
    done = yard("run", "tune.py", "--workers", 2)
    assert (done.out, "fills another" in done.err) == ("[0, 1, 2, 3] [0, 1, 2, 3]\n", True)


def test_a_modules_pool_that_no_trial_uses_is_left_out_for_fresh_processes(yard):
    module = """
        import concurrent.futures, os, threading
        pool = concurrent.futures.ThreadPoolExecutor(1)
        class Registry: lock = threading.Lock()
        held = {'file': open(__file__, 'a')}
        def prepare(): pool.submit(int)
        def pid(trial): return os.getpid()
        prepare()
    """
    yard.write("tools.py", module)
    script(
        yard,
        """
        from tools import pid
        (study := optuna.create_study()).optimize(pid, n_trials=1)
        print(study.best_value == os.getpid())
        """,
    )
    assert yard("run", "tune.py", "--workers", 2).out == "False\n"


def test_trials_that_fail_only_in_fresh_processes_go_on_in_the_scripts_own(yard):
    script(
        yard,
        """
        import threading
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        csv.register_dialect("mine")
        study = optuna.create_study()
        study.optimize(lambda trial: len(csv.get_dialect("mine").delimiter), n_trials=2)
        print(study.best_value)
        """,
    )
    done = yard("run", "tune.py", "--workers", 2, "--max-failures", 2)
    assert (done.out, "fail in fresh processes" in done.err) == ("1.0\n", True)


def test_the_set_up_reads_the_terminal_and_ps_shows_no_secret(yard):
    script(
        yard,
        """
        import psutil
        answer = input()
        def objective(trial):
            family = [own := psutil.Process(), *own.parents()[:4]]
            trial.set_user_attr("ps", " ".join(word for p in family for word in p.cmdline()))
            return 0
        optuna.create_study().optimize(objective, n_trials=1)
        print(answer, "FAKE" in sys.argv[1])
        """,
    )
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"yes\n")
    words = ("run", "tune.py", "--workers", 2, "--", "postgresql://me:FAKE-pw@127.0.0.1/data")
    in_terminal = ["setsid", "--ctty", *COMMAND]
    done = yard(*words, program=in_terminal, stdin=terminal, process_group=None)
    os.close(keyboard), os.close(terminal)
    assert done.out == "yes True\n"
    shown = yard.trials()[0].user_attrs["ps"]
    assert ("FAKE" in shown, shown.count("postgresql://")) == (False, 5)


def test_the_appends_of_all_ranks_are_undone_and_the_header_stays_first(yard):
    script(
        yard,
        """
        import torch
        rank, best = os.environ["RANK"], 1
        log = open(f"log-{rank}", "a")
        print("header", file=log)
        def objective(trial):
            global best
            print(trial.number, file=log, flush=True)
            best = min(best, in_pairs(trial))
            return best
        optuna.create_study().optimize(objective, n_trials=2)
        """,
    )
    done = yard("run", "tune.py", "--workers", 2, "--nproc-per-trial", 2, "--gpus", "none")
    assert "start again: 0, 1" in done.err
    assert [(yard.dir / f"log-{rank}").read_text() for rank in "01"] == ["header\n0\n1\n"] * 2
