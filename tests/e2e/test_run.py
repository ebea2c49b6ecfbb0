import importlib.util
import json

import pytest
import torch
from objectives import PLAIN, QUICK
from yard import ROOT, wait_until

RUN = ("run", "tune.py", "--direction", "minimize")


def test_digits_reach_95_percent_and_the_best_weights_give_the_best_value(yard):
    example = ROOT / "examples/digits.py"
    done = yard("run", example, "--direction=maximize", "--trials=6", "--workers=2", "--seed=0")
    best = yard.json("best")
    assert list(best) == ["number", "value", "params", "dir", "checkpoint", "seed"]
    assert best["value"] >= 0.95
    assert all(f"Trial {number} " in done.err for number in range(6))

    spec = importlib.util.spec_from_file_location("digits", example)
    spec.loader.exec_module(digits := importlib.util.module_from_spec(spec))
    model = digits.make_model(best["params"]["width"], best["params"]["dropout"]).eval()
    model.load_state_dict(torch.load(best["checkpoint"])["model"])
    x, y = digits.datasets()[1].tensors
    assert digits.accuracy(model(x), y).item() == pytest.approx(best["value"], abs=1e-5)


@pytest.mark.parametrize("target", ["project/tune.py", "project/tune.py:objective"])
def test_the_file_has_its_neighbours_and_its_own_arguments(yard, target):
    for name in ("hpo", "storage", "trials", "observers"):
        yard.write(f"project/{name}.py", "OWN = 1")
    yard.write("random.py", "raise SystemExit('the working folder must not be on the path')")
    yard.write(
        "project/tune.py",
        """
        import argparse, sys, hpo, storage, trials, observers
        parser = argparse.ArgumentParser()
        parser.add_argument("--trials", type=float)
        own = parser.parse_args().trials

        def objective(trial):
            assert "torch" not in sys.modules
            return own + hpo.OWN + storage.OWN + trials.OWN + observers.OWN
        """,
    )
    yard("run", target, "--direction", "minimize", "--trials", 1, "--", "--trials", 0.5)
    assert yard.json("best")["value"] == 4.5


@pytest.mark.parametrize("flags", [(), ("-E",)])  # With -E, it is found as it was installed.
def test_a_launched_command_fixes_the_order_of_sets_and_keeps_its_folder_off_the_path(yard, flags):
    body = "import os, sys\nfound = sys.flags.hash_randomization + (os.getcwd() in sys.path)"
    yard.write("project/tune.py", f"{body}\nobjective = lambda trial: found")
    words = ("run", "project/tune.py", *RUN[2:], "--trials", 1)
    yard.python(*flags, "-m", "trialyard", *words, env={"PYTHONHASHSEED": None})
    assert yard.trials()[0].value == 0


def test_the_run_ends_when_the_process_that_forks_its_workers_dies(yard):
    yard.write("tune.py", "import os\ndef objective(trial): os.kill(os.getppid(), 9)")
    done = yard("run", "tune.py", "--direction=minimize", "--trials=1", code=1)
    assert "The process that starts the workers has died" in done.err


def test_cpu_threads_are_divided_unless_the_user_has_set_them(yard):
    yard.write("tune.py", "import os\nobjective = lambda trial: int(os.environ['OMP_NUM_THREADS'])")
    from trialyard.hpo.gpus import usable_cpus

    for name, given, expected in (("a", None, max(1, usable_cpus() // 2)), ("b", "7", 7)):
        yard(*RUN, "--trials", 2, "--workers", 2, "--study", name, env={"OMP_NUM_THREADS": given})
        assert {trial.value for trial in yard.trials(name)} == {expected}


def test_status_shows_the_workers_and_stop_lets_their_trials_end(yard):
    yard.write("tune.py", PLAIN)
    yard.hold("1-3")
    run = yard.start(*RUN, "--trials", 4)
    worker = yard.held("1-3")
    wait_until(lambda: [w["epoch"] for w in yard.json("status")["workers"]] == [3])
    status = yard.json("status")
    counts = {"complete": 1, "pruned": 0, "failed": 0, "running": 1, "waiting": 0}
    assert (status["study"], status["budget"], status["percent"]) == ("tune", 4, 25.0)
    assert (status["counts"], status["best"]["number"]) == (counts, 0)
    expected = {"id": 0, "pid": worker.pid, "trial": 1, "epochs": 4, "step": None, "steps": None}
    assert expected.items() <= status["workers"][0].items()
    assert {"host", "eta_seconds"} <= status["workers"][0].keys()
    assert 0 < status["eta_low_seconds"] <= status["eta_seconds"] <= status["eta_high_seconds"]
    assert "is running" in yard("delete", "--yes", code=2).err
    yard("stop")
    yard.release("1-3")
    run.finish()
    assert yard.json("status")["counts"] == counts | {"complete": 2, "running": 0}
    yard("run", "tune.py")
    assert len(yard.trials()) == 4


def test_a_custom_pruner_reads_the_early_stopping_state(yard):
    yard.write(
        "tune.py",
        """
        import optuna, trialyard

        class Stalled(optuna.pruners.BasePruner):
            def prune(self, study, trial):
                return trial.user_attrs["yard:epochs_no_improve"] == 2

        def objective(trial):
            with trialyard.observe(trial, epochs=9, smoothing=0) as run:
                for epoch in run.epochs():
                    run.report(abs(epoch - 3))
            return run.best
        """,
    )
    yard(*RUN, "--trials", 1, "--pruner", "tune.py:Stalled", "--no-csv", "--no-tensorboard")
    (trial,) = yard.trials()
    assert (trial.user_attrs["yard:outcome"], trial.last_step) == ("pruned", 5)
    assert [path.name for path in yard.folder(trial).iterdir()] == ["output.log"]


def test_the_log_has_a_heading_and_all_output_and_can_be_followed(yard):
    yard.write(
        "tune.py",
        PLAIN.replace("        with open", "        say(epoch)\n        with open")
        + "import ctypes\n"
        + "def say(epoch): print('py', epoch); ctypes.CDLL(None).printf(b'c %d\\n', epoch)\n",
    )
    yard.hold("0-2")
    run = yard.start(*RUN, "--trials", 1, "--", "--api-key", "hunter2")
    yard.held("0-2")
    follow = yard.start("logs", 0, "--follow")
    wait_until(lambda: "py 1" in follow.out)
    yard.release("0-2")
    assert "py 4" in run.finish().err
    (trial,) = yard.trials()
    log = follow.finish().out
    assert log == yard("logs", 0).out == (yard.folder(trial) / "output.log").read_text()
    parts = ["host: ", "-- ARGS", f"seed: {trial.user_attrs['yard:seed']}", "py 4", "c 4"]
    assert all(part in log for part in [*parts, f"x = {trial.params['x']}"])
    assert "hunter2" not in log


def test_json_stays_valid_with_an_infinite_value(yard):
    yard.write("tune.py", "objective = lambda trial: float('inf')")
    yard(*RUN, "--trials", 1)
    for command in ("best", "status"):
        assert '"inf"' in json.dumps(json.loads(yard(command, "--json").out), allow_nan=False)


def test_the_quick_commands_do_not_import_torch(yard):
    yard.write("tune.py", QUICK)
    yard(*RUN, "--trials", 1)
    program = """if True:
        import sys
        from trialyard.hpo.cli import main
        for words in ("--help", "run --help", "status", "best", "list"):
            main(words.split(), standalone_mode=False)
            assert "torch" not in sys.modules, words
            assert ("optuna" in sys.modules) == ("--help" not in words), words
    """
    assert "Trial" in yard.python("-c", program).out
