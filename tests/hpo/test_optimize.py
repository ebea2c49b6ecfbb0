"""`trialyard.optimize` under python, under `run` and in a notebook."""

import json
import signal
import subprocess
import sys
import textwrap
import threading

import nbformat
import pytest
from nbclient import NotebookClient
from objectives import HOLD
from yard import wait_until

import trialyard

PROGRAM = """
import optuna, trialyard
print("set-up")
seen = []

def bowl(trial):
    hold(trial.number)
    return trial.suggest_float("x", 0, 1)

for shift in range(2):
    study = trialyard.optimize(
        bowl, direction="minimize", trials=3, workers=2, sampler=optuna.samplers.RandomSampler(),
        callbacks=[lambda study, trial: seen.append(os.getpid())],
    )
    print(study.study_name, [trial.state.name for trial in study.trials].count("COMPLETE"))
print(seen == [os.getpid()] * 6 or len(seen))
"""


def test_ctrl_c_raises_the_same_program_resumes_and_a_finished_one_starts_anew(yard):
    yard.write("tune.py", HOLD + PROGRAM)
    yard.hold("2")
    first = yard.start("tune.py", program=[sys.executable])
    yard.held("2")
    wait_until(lambda: [t.state.name for t in yard.trials()].count("COMPLETE") == 2)
    first.send_signal(signal.SIGINT)
    wait_until(lambda: "Stopping" in first.err)
    yard.release("2")
    assert "KeyboardInterrupt" in first.finish(-signal.SIGINT).err
    assert yard.trials()[2].state.name == "WAITING"
    assert yard.script("tune.py").out == "set-up\nbowl 3\nbowl-2 3\n6\n"
    assert yard("run", "tune.py", "--trials", 2).out == "set-up\nbowl-3 2\nbowl-4 2\n4\n"


def test_a_crashed_worker_is_replaced_and_a_started_cuda_is_never_forked(yard):
    body = """
        import os, sys, trialyard
        if "cuda" in sys.argv:
            __import__("torch").cuda.is_initialized = lambda: True
        sys.mark = "forked"

        def objective(trial):
            if not os.path.exists("died"):
                os.makedirs("died", exist_ok=True), os._exit(3)
            trial.set_user_attr("how", getattr(sys, "mark", "fresh"))
            return 0
        study = trialyard.optimize(objective, direction="minimize", trials=2, workers=2)
        print({trial.user_attrs["how"] for trial in study.trials})
        """
    yard.write("tune.py", body)
    assert yard.script("tune.py").out == "{'forked'}\n"
    assert yard("run", "tune.py", "--", "cuda").out == "{'fresh'}\n"


@pytest.mark.slow
def test_an_objective_that_cannot_be_sent_runs_here_and_failures_are_exceptions(tmp_path):
    lock, stop, seen = threading.Lock(), threading.Event(), []
    threading.Thread(target=stop.wait, daemon=True).start()

    def objective(trial):
        with lock:
            seen.append(trial.number)
        return 1 / (trial.number < 2)

    where = {"study": "s", "dir": tmp_path, "workers": 2, "max_failures": 1}
    try:
        with pytest.raises(trialyard.UsageError, match="direction"):
            trialyard.optimize(objective, trials=2, **where)
        study = trialyard.optimize(objective, direction="minimize", trials=2, **where)
        assert (seen, study.best_value) == ([0, 1], 1)
        with pytest.raises(trialyard.StudyFailed, match="ZeroDivisionError"):
            trialyard.optimize(objective, trials=3, **where)
    finally:
        stop.set()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"n_trials": 3}, "Did you mean trials="),
        ({"trials": 0}, "whole number"),
        ({"direction": "up"}, "minimize"),
        ({"timeout": "soon"}, "soon"),
        ({"sampler": "tep"}, "Did you mean 'tpe'"),
        ({"study": 3}, "a name or an optuna.Study"),
        ({"study": ""}, "empty"),
    ],
)
def test_options_are_checked_as_flags_are(tmp_path, options, said):
    with pytest.raises(trialyard.UsageError, match=said):
        trialyard.optimize(lambda trial: 0, dir=tmp_path / "runs", **options)
    assert not (tmp_path / "runs").exists()


TUNE = """
first = trialyard.optimize(objective, direction="minimize", trials=3, workers=2)
second = trialyard.optimize(objective, direction="maximize", trials=2, workers=2)
print(first.study_name, len(first.trials), second.study_name, len(second.trials))
"""
DEFINE = """
import signal, trialyard
kernel = os.getpid()

def objective(trial):
    x = trial.suggest_float("x", 0, 1)
    if trial.number == 2 and not os.path.exists("interrupted"):
        os.mkdir("interrupted")
        os.kill(kernel, signal.SIGINT)
        while True:
            trial.set_user_attr("waiting", True)
            time.sleep(0.01)
    with open("ledger", "a") as ledger:
        print(os.getpid() != kernel, file=ledger)
    return x
"""


def test_a_notebook_tunes_two_studies_and_resumes_after_an_interrupt(yard):
    cells = [nbformat.v4.new_code_cell(text) for text in (HOLD + DEFINE, TUNE, TUNE)]
    notebook = nbformat.v4.new_notebook(cells=cells)
    where = {"metadata": {"path": str(yard.dir)}}
    NotebookClient(notebook, allow_errors=True, resources=where, timeout=200).execute(env=yard.env)
    _, interrupted, resumed = (cell.outputs for cell in notebook.cells)
    assert interrupted[-1].ename == "KeyboardInterrupt"
    printed = "".join(each.text for each in resumed if each.get("name") == "stdout")
    assert printed == "objective 3 objective-2 2\n", json.dumps(resumed)
    views = [each.data["text/plain"] for each in resumed if each.output_type == "display_data"]
    assert ["100" in view for view in views] == [True, True]
    assert (yard.dir / "ledger").read_text().split() == ["True"] * 5


def test_a_session_notices_edits_to_what_trials_change_and_undoes_none(yard):
    session = """
        import numpy, trialyard
        table, seen = numpy.zeros(3), []
        def objective(trial):
            table[0] += 1
            seen.append(trial.study.study_name)
            return len(table)
        def values(study, trials, **more):
            options = {"study": study, "trials": trials, "direction": "maximize", **more}
            return [trial.value for trial in trialyard.optimize(objective, **options).trials]
        values("a", 1), values("b", 1), values("a", 2)
        print(seen, table[0])
        table = numpy.zeros(5)
        try:
            values("a", 3)
        except trialyard.UsageError as error:
            print("`table`" in str(error), values("a", 3, accept_changes=True))
    """
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(session)],
        cwd=yard.dir, env=yard.env, capture_output=True, text=True, check=False,
    )  # fmt: skip
    assert done.stdout == "['a', 'b', 'a'] 3.0\nTrue [3.0, 3.0, 5.0]\n", done.stderr


def test_results_are_loaded_from_the_study_that_optimize_returns(yard):
    script = """
        import optuna, trialyard
        storage = optuna.storages.RDBStorage("sqlite:///own.db")
        options = {"direction": "minimize", "trials": 2, "storage": storage}
        study = trialyard.optimize(lambda trial: trial.suggest_float("x", 0, 1), **options)
        print(trialyard.load_best(study).value == study.best_value)
        print(len(trialyard.load_results(study).trials))
    """
    yard.write("tune.py", script)
    assert yard("tune.py", program=[sys.executable]).out.split()[-2:] == ["True", "2"]
