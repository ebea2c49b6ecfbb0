"""What `trialyard run` promises a script that it takes over."""

import json
import signal
import textwrap

import optuna
import pytest
from yard import wait_until

HEAD = """
import os, sys, time
from pathlib import Path
import optuna

def objective(trial):
    return trial.suggest_float("x", 0, 1)

def note(text):
    with open("notes", "a") as file:
        print(text, file=file)

def notes():
    return Path("notes").read_text().split()

def until(condition):
    while not condition():
        time.sleep(0.02)

def meet(trial, workers=2):
    "No trial ends before each worker has one."
    Path(f"worker-{os.getpid()}").touch()
    until(lambda: len(list(Path().glob("worker-*"))) >= workers)
    return objective(trial)
"""


def script(yard, body):
    yard.write("tune.py", HEAD + textwrap.dedent(body))


def notes(yard):
    file = yard.dir / "notes"
    return file.read_text().split() if file.exists() else []


def states(yard):
    return [trial.state.name for trial in yard.trials()]


CHOOSY = """
class Half(optuna.samplers.RandomSampler):
    def sample_independent(self, *arguments):
        return 0.5

class Always(optuna.pruners.BasePruner):
    def prune(self, study, trial):
        return trial.number > 0

def pruned(trial):
    trial.report(x := objective(trial), 1)
    if trial.should_prune():
        raise optuna.TrialPruned
    return x

study = optuna.create_study(
    study_name="mine", storage="sqlite:///mine.db", direction="maximize",
    sampler=Half(), pruner=Always(),
)
study.set_metric_names(["accuracy"])
study.set_user_attr("data", "toy")
study.optimize(pruned, n_trials=3, callbacks=[lambda study, trial: note(trial.number)])
print(study.study_name, study.direction.name)
"""


def test_the_scripts_choices_hold(yard):
    script(yard, CHOOSY)
    yard.url = f"sqlite:///{yard.dir}/mine.db"
    assert yard("run", "tune.py").out == "mine MAXIMIZE\n"
    study = yard.study("mine")
    assert (study.metric_names, study.user_attrs) == (["accuracy"], {"data": "toy"})
    assert [trial.params["x"] for trial in study.trials] == [0.5] * 3
    assert states(yard) == ["COMPLETE", "PRUNED", "PRUNED"]
    assert notes(yard) == ["0", "1", "2"]
    exported = json.loads(yard("export", "--format", "json", "--storage", yard.url).out)
    assert (exported[0]["best_epoch"], exported[0]["outcome"]) == (1, "finished")


def test_flags_override_the_script(yard):
    script(yard, CHOOSY)
    flags = "--direction minimize --sampler random --pruner none --trials 2 --study other"
    assert yard("run", "tune.py", *flags.split(), "--storage", yard.url).out == "other MINIMIZE\n"
    assert states(yard) == ["COMPLETE"] * 2
    assert 0.5 not in [trial.params["x"] for trial in yard.trials()]
    assert not (yard.dir / "mine.db").exists()


def test_what_is_unset_gets_our_defaults_and_a_raised_budget_resumes(yard):
    body = """
        study = optuna.create_study()
        study.enqueue_trial({{"x": 0.25}})
        study.add_trial(optuna.trial.create_trial(value=7.0))
        study.optimize(objective, n_trials={})
        print(len(study.trials), type(study.sampler).__name__, type(study.pruner).__name__)
        """
    for asked, total in ((3, 4), (5, 6)):
        script(yard, body.format(asked))
        assert yard("run", "tune.py", "--workers", 2).out == f"{total} CurveSampler CurvePruner\n"
    values = [trial.value for trial in yard.study("tune").trials]
    assert (len(values), values.count(0.25), values.count(7.0)) == (6, 1, 1)


def test_n_jobs_workers_share_one_set_up_and_draw_apart(yard):
    script(
        yard,
        """
        note("before")
        seen = []
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
        study.optimize(lambda t: seen.append(t.number) or meet(t, 3), n_trials=9, n_jobs=3)
        note("after")
        print(seen)
        """,
    )
    assert yard("run", "tune.py").out == f"{list(range(9))}\n"
    assert notes(yard) == ["before", "after"]
    assert len({trial.params["x"] for trial in yard.trials()}) == 9


def test_the_timeout_counts_from_the_first_trial(yard):
    script(
        yard,
        """
        time.sleep(1.5)
        study = optuna.create_study()
        study.optimize(lambda trial: time.sleep(0.1) or objective(trial), timeout=1)
        print("after")
        """,
    )
    assert yard("run", "tune.py").out == "after\n"
    assert set(states(yard)) == {"COMPLETE"}


@pytest.mark.parametrize(
    "call",
    [
        "objective, callbacks=[lambda study, trial: trial.number == 3 and study.stop()]",
        "lambda trial: (trial.number == 3 and trial.study.stop()) or objective(trial)",
        "objective, callbacks=[optuna.study.MaxTrialsCallback(4)]",
    ],
)
def test_study_stop_ends_the_study_and_the_script_goes_on(yard, call):
    script(yard, f"study = optuna.create_study()\nstudy.optimize({call})\nprint(len(study.trials))")
    assert yard("run", "tune.py").out == "4\n"


def test_errors_in_catch_are_no_failures_and_others_are(yard):
    script(
        yard,
        """
        def flaky(trial):
            if trial.number < 3:
                raise KeyError("expected")
            return 1 / (trial.number < 5)

        optuna.create_study().optimize(flaky, n_trials=int(sys.argv[1]), catch=(KeyError,))
        print("after")
        """,
    )
    assert yard("run", "tune.py", "--max-failures", 2, "--", 2).out == "after\n"
    assert states(yard) == ["FAIL"] * 3 + ["COMPLETE"] * 2
    failed = yard("run", "tune.py", "--max-failures", 2, "--trials", 3, "--", 2, code=1)
    assert (failed.out, "ZeroDivisionError" in failed.err) == ("", True)


def test_a_constraints_func_is_honoured(yard):
    script(
        yard,
        """
        sampler = optuna.samplers.TPESampler(constraints_func=lambda t: [0.5 - t.params["x"]])
        study = optuna.create_study(sampler=sampler)
        study.enqueue_trial({"x": 0.1})
        study.enqueue_trial({"x": 0.6})
        study.optimize(objective, n_trials=2)
        print(study.best_value)
        """,
    )
    assert yard("run", "tune.py").out == "0.6\n"
    assert yard.json("best")["value"] == 0.6


@pytest.mark.parametrize(
    "wipe",
    [
        "optuna.delete_study(study_name='s', storage=URL)",
        "(db := optuna.storages.RDBStorage(URL)).delete_study(db.get_study_id_from_name('s'))",
        "Path('s.db').unlink()",
    ],
)
def test_starting_afresh_never_wipes_a_running_or_resumed_study(yard, wipe):
    script(
        yard,
        f"""
        URL = "sqlite:///s.db"
        if os.path.exists("s.db"):
            {wipe}
        study = optuna.create_study(study_name="s", storage=URL)
        study.optimize(meet, n_trials=3)
        print([trial.value for trial in study.trials])
        """,
    )
    first = yard("run", "tune.py", "--workers", 2)
    again = yard("run", "tune.py")
    assert (again.out, len(json.loads(first.out))) == (first.out, 3)
    assert "passed over" in again.err
    assert "created in memory" not in again.err


def test_the_scripts_other_studies_are_real(yard):
    url = yard.url = f"sqlite:///{yard.dir}/s.db"
    old = optuna.create_study(study_name="old", storage=url, direction="maximize")
    old.enqueue_trial({"x": 0.75})
    old.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=1)
    optuna.create_study(study_name="stale", storage=url)
    script(
        yard,
        """
        URL = "sqlite:///s.db"
        optuna.delete_study(study_name="stale", storage=URL)
        old = optuna.create_study(study_name="old", storage=URL, load_if_exists=True)
        new = optuna.create_study(study_name="new", storage=URL, direction=old.direction)
        later = optuna.create_study(study_name="later", storage=URL)
        later.enqueue_trial({"x": 0.5})
        new.enqueue_trial(old.best_params)
        new.optimize(objective, n_trials=1)
        later.optimize(objective, n_trials=1)
        print(new.direction.name, new.best_value, later.best_value)
        """,
    )
    assert yard("run", "tune.py").out == "MAXIMIZE 0.75 0.5\n"
    counts = {name: len(yard.trials(name)) for name in optuna.get_all_study_names(url)}
    assert counts == {"old": 1, "new": 1, "later": 1}


def test_the_code_after_optimize_runs_in_one_of_two_runners(yard):
    script(yard, "optuna.create_study().optimize(meet, n_trials=4)\nprint('after')")
    runners = [yard.start("run", "tune.py") for _ in range(2)]
    assert sorted(runner.finish().out for runner in runners) == ["", "after\n"]


@pytest.mark.parametrize("how", ["stop", "signal"])
def test_an_endless_study_ends_with_stop_and_exits_through_finally_at_sigterm(yard, how):
    script(
        yard,
        """
        try:
            optuna.create_study().optimize(lambda trial: time.sleep(0.05) or objective(trial))
        finally:
            note("after")
        """,
    )
    runner = yard.start("run", "tune.py")
    wait_until(yard.trials)
    yard("stop") if how == "stop" else runner.send_signal(signal.SIGTERM)
    runner.finish(0 if how == "stop" else 143)
    assert notes(yard) == ["after"]


def test_a_failure_after_optimize_is_the_commands_failure(yard):
    script(yard, "optuna.create_study().optimize(objective, n_trials=2)\nraise OSError('no plot')")
    assert "OSError: no plot" in yard("run", "tune.py", "--isolate", code=1).err
    assert states(yard) == ["COMPLETE"] * 2


def test_attributes_in_a_database_must_fit_json(yard):
    script(
        yard,
        """
        import numpy

        def noting(trial):
            trial.set_user_attr("a", [numpy.float32(0.5), (1, 2)] if trial.number else object())
            return int(trial.suggest_categorical("n", numpy.arange(3, 4)))

        study = optuna.create_study(storage="sqlite:///own.db")
        study.optimize(noting, n_trials=1)
        print(study.best_trial.user_attrs["a"], study.best_params)
        """,
    )
    done = yard("run", "tune.py")
    assert done.out == "[0.5, [1, 2]] {'n': 3}\n"
    assert "save other objects in files" in done.err


def test_a_file_without_a_study_falls_back_to_its_objective(yard):
    script(yard, "")
    assert "--direction" in yard("run", "tune.py", "--trials", 2, code=2).err
    yard("run", "tune.py", "--trials", 2, "--direction", "maximize")
    assert states(yard) == ["COMPLETE"] * 2


JOURNAL = """
from optuna.storages.journal import JournalFileBackend, JournalStorage
study = optuna.create_study(storage=JournalStorage(JournalFileBackend("journal.log")))
study.optimize(objective, n_trials=2)
"""
THREAD = """
from concurrent.futures import ThreadPoolExecutor
ThreadPoolExecutor().submit(optuna.create_study().optimize, objective, 2).result()
"""
PROCESS = """
import multiprocessing
def work():
    optuna.load_study(study_name="s", storage="sqlite:///s.db").optimize(objective, 2)
if __name__ == "__main__":
    optuna.create_study(study_name="s", storage="sqlite:///s.db")
    with multiprocessing.get_context({!r}).Pool(1) as pool:
        pool.apply(work)
"""


@pytest.mark.parametrize(
    ("body", "remedy"),
    [
        ("s = optuna.create_study()\ns.tell(t := s.ask(), objective(t))", "pass it to study.opt"),
        (JOURNAL, "Add --storage sqlite:///runs/studies.db"),
        (THREAD, "as --workers"),
        (PROCESS.format("fork"), "as --workers"),
        (PROCESS.format("spawn"), "as --workers"),
        ("optuna.create_study()", "tune.py:FUNCTION"),
    ],
    ids=["ask and tell", "journal", "thread", "fork", "spawn", "no optimize"],
)
def test_what_cannot_be_taken_over_says_what_to_do(yard, body, remedy):
    script(yard, body)
    assert remedy in yard("run", "tune.py", code=2).err
    assert not (yard.dir / "runs").exists()


def test_a_journal_gives_way_to_storage(yard):
    script(yard, JOURNAL)
    yard("run", "tune.py", "--storage", "sqlite:///runs/studies.db")
    assert states(yard) == ["COMPLETE"] * 2


def test_several_objectives_work_in_every_command(yard):
    script(
        yard,
        """
        def both(trial):
            x = objective(trial)
            print("training")
            return 1 / (trial.number != 1) * x, x

        optuna.create_study(directions=["minimize", "maximize"]).optimize(both, n_trials=2)
        """,
    )
    yard("run", "tune.py")
    front = yard.json("best")
    assert sorted(trial["number"] for trial in front) == [0, 2]
    assert [trial["value"] for trial in yard.json("status")["best"]] == [t["value"] for t in front]
    assert "tune" in yard("status").out
    assert "minimize,maximize" in yard("list").out
    assert "training" in yard("logs", 0).out
    assert "Pareto front" in yard("replay", "tune.py", code=2).err
    x = yard.trials()[2].params["x"]
    assert f"Trial 2: {x!r}, {x!r} " in yard("replay", "tune.py", 2).out
    yard("retry", 1)
    yard.write("all.csv", yard("export").out)
    yard("enqueue", "--from", "all.csv")
    assert states(yard)[3:] == ["WAITING"] * 5  # The export held the retry too.
    yard("stop")
    yard("delete", "--yes")
    assert yard.trials() == []


@pytest.mark.parametrize(
    "given", ["", "sampler=optuna.samplers.TPESampler()", "storage='sqlite:///s.db'"]
)
def test_a_pickled_study_needs_only_optuna(yard, given):
    body = f"""
        import pickle
        study = optuna.create_study({given})
        study.optimize(objective, n_trials=2)
        data = pickle.dumps(study)
        print(b"trialyard." in data, len(pickle.loads(data).trials))
    """
    script(yard, body)
    assert yard("run", "tune.py").out == "False 2\n"


@pytest.mark.parametrize("value", ["lambda: x", "weakref.ref(Model)"])
def test_an_attribute_that_pickle_refuses_comes_back_from_two_workers(yard, value):
    body = f"""
        import weakref
        class Model: pass
        def noting(trial):
            trial.set_user_attr("model", model := Model())
            x = objective(trial)
            model.predict = {value}
            return x
        (study := optuna.create_study()).optimize(noting, n_trials=3)
        model = study.best_trial.user_attrs["model"]
        print(type(model) is Model, model.predict() in (study.best_value, Model))
    """
    script(yard, body)
    done = yard("run", "tune.py", "--workers", 2)
    assert (done.out, "one at a time" in done.err) == ("True True\n", True)
    assert {file.stat().st_mode & 0o077 for file in yard.dir.glob("runs/*/attributes/*")} == {0}


def test_an_attribute_that_pickle_refuses_comes_back_in_a_resumed_study(yard):
    body = """
        def noting(trial):
            trial.set_user_attr("model", lambda n=trial.number: n)
            return objective(trial)
        (study := optuna.create_study()).optimize(noting, n_trials=1)
        print([trial.user_attrs["model"]() for trial in study.trials])
    """
    script(yard, body)
    yard("run", "tune.py")
    assert yard("run", "tune.py", "--trials", 2).out == "[0, 1]\n"


def test_other_handles_on_the_study_and_attributes_that_are_filled_later(yard):
    script = """
        import optuna, os
        def objective(trial):
            trial.set_user_attr("history", history := [])
            history.append(1)
            if trial.number == 0:
                raise ValueError(f"The server refused {os.environ['WANDB_API_KEY']}")
            return 1.0
        study = optuna.create_study()
        for step in range(2):
            optuna.Study(study.study_name, study._storage).optimize(objective, n_trials=1)
        print([trial.user_attrs["history"] for trial in study.trials])
    """
    yard.write("tune.py", script)
    key = "0123456789abcdef" * 2
    done = yard("run", "tune.py", env={"WANDB_API_KEY": key})
    assert done.out == "[[1], [1], [1]]\n"
    files = [file for file in (yard.dir / "runs").rglob("*") if file.is_file()]
    assert not [file for file in files if key.encode() in file.read_bytes()]


def test_secrets_of_the_environment_are_masked_in_what_the_set_up_and_the_trials_print(yard):
    script = """
        import os
        print(os.environ["DB_PASSWORD"])
        os.environ["WANDB_API_KEY"] = "0123456789abcdef" * 2  # As `load_dotenv` would.
        def objective(trial):
            print("It has", os.environ["DB_PASSWORD"], os.environ["WANDB_API_KEY"])
            return 1
    """
    yard.write("tune.py", script)
    done = yard(
        "run", "tune.py", "--direction=minimize", "--trials=1", env={"DB_PASSWORD": "Tr0ub4d"}
    )
    assert "It has *** ***" in done.err and "Tr0ub4d" not in done.out + done.err
