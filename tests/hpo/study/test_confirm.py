import json
import signal
from collections import Counter

import optuna
import pytest
from objectives import PAUSABLE, story
from yard import is_gone, wait_until

NOISY = """
import os, random, sys

def objective(trial):
    x = trial.suggest_categorical("x", [0, 10, 20, 30])
    with open(os.environ.get("LEDGER", "ledger"), "a") as ledger:
        print(trial.number, x, trial.user_attrs.get("yard:seed", 0), file=ledger)
    if os.path.exists("broken") and x == 10:
        raise ValueError("no data")
    trial.report(x, 1)
    if trial.should_prune():
        raise AssertionError("confirm never prunes")
    return x + random.gauss(0, 1) + len(sys.argv[1:]) + trial.user_attrs.get("shift", 0)
"""
RUN = ("run", "tune.py", "--direction=minimize", "--seed=1")


def studied(yard, source=NOISY, trials=6):
    yard.write("tune.py", source)
    yard(*RUN, "--trials", trials, "--pruner=none", env={"LEDGER": "earlier"})
    return story(yard.trials("tune"))


def test_it_trains_paired_seeds_once_each_and_leaves_the_study_alone(any_yard):
    yard = any_yard
    before, best = studied(yard), yard.json("best")
    found = yard.json("confirm", "tune.py", "--seeds=3", "--workers=2")
    keys = ["number", "params", "value", "values", "mean", "low", "high", "tied", "feasible"]
    assert [list(each) for each in found] == [keys] * 3
    assert [(each["params"]["x"], each["tied"]) for each in found] == [
        (0, True),
        (10, False),
        (20, False),
    ]
    assert (found[0]["number"], found[0]["value"]) == (best["number"], best["value"])
    assert found[0]["low"] < found[0]["mean"] < found[0]["high"]
    seeds = Counter(seed for *_, seed in yard.ledger())
    assert list(seeds.values()) == [3] * 3
    assert not seeds.keys() & {trial.user_attrs["yard:seed"] for trial in yard.trials("tune")}

    more = yard.json("confirm", "tune.py", "--seeds=4")
    assert (len(yard.ledger()), more[0]["values"][:3]) == (12, found[0]["values"])
    assert (story(yard.trials("tune")), yard.json("best")) == (before, best)
    assert [study["study"] for study in yard.json("list")] == ["tune"]


def test_its_words_and_replay_with_one_of_its_seeds(yard):
    studied(yard)
    out = yard("confirm", "tune.py", "--top=2", "--seeds=3").out
    assert "has the best mean. It is better than trial" in out
    assert "The study's value" in out and "ignores the seed" not in out
    (first, _), seed = yard.json("confirm", "tune.py", "--top=2", "--seeds=3"), out.split()[-1]
    assert f": {first['values'][-1]!r} (in the" in yard("replay", "tune.py", "--seed", seed).out


def test_failed_runs_are_named_and_trained_next_time_and_other_arguments_share_none(yard):
    studied(yard)
    broken = yard.write("broken", "")
    done = yard("confirm", "tune.py", "--top=2", "--seeds=2", "--json")
    assert json.loads(done.out)[1]["values"] == [None, None] and "2 runs of trial" in done.err
    broken.unlink()
    plain = yard.json("confirm", "tune.py", "--top=2", "--seeds=2")
    assert [x for _, x, _ in yard.ledger()] == [0, 10, 0, 10, 10, 10]
    other = yard("confirm", "tune.py", "--top=2", "--seeds=2", "--json", "--", "--long")
    assert json.loads(other.out)[0]["mean"] == pytest.approx(plain[0]["mean"] + 1)
    assert "the study ran: the arguments" in other.err
    yard("delete", "--yes")
    assert optuna.get_all_study_names(yard.url) == []
    assert list((yard.dir / "runs").glob("tune*")) == []


def test_an_objective_that_ignores_the_seed_is_called_out(yard):
    studied(yard, NOISY.replace("random.gauss", "random.Random(0).gauss"))
    out = yard("confirm", "tune.py", "--seeds=2").out
    assert "ignores the seed" in " ".join(out.split()) and "better" not in out


def test_it_goes_on_from_its_checkpoint_after_a_kill_and_after_stop(yard):
    studied(yard, PAUSABLE.replace("epochs=16", "epochs=16, checkpoint_every=1"), trials=2)
    words = ("confirm", "tune.py", "--top=2", "--seeds=2")
    (yard.dir / "ledger").unlink()
    next(yard.dir.glob("runs/*/written-files.jsonl")).unlink()  # Or the ledger would be put back.
    yard.hold("1001-5")
    first = yard.start(*words)
    worker = yard.held("1001-5")
    first.send_signal(signal.SIGKILL)
    wait_until(lambda: is_gone(worker))
    yard.release("1001-5")
    yard.hold("1002-3")
    second = yard.start(*words)
    yard.held("1002-3")
    assert "Asked 1 runner" in yard("stop").out
    wait_until(lambda: "Stopping once" in second.err)
    yard.release("1002-3")
    assert "1 run of trial" in second.finish().out
    assert all(None not in each["values"] for each in yard.json(*words))
    assert len(set(yard.ledger())) == 64 and len(yard.ledger()) <= 65


SCRIPT = """
import optuna, pathlib, random

results = open("results.csv", "w")

def objective(trial):
    x = trial.suggest_float("x", 0, 1)
    pathlib.Path(f"model-{trial.number}").write_text(str(x))
    print(trial.number, file=results, flush=True)
    if trial.number > 2:
        trial.study.stop()
    return x + random.random()

study = optuna.create_study(study_name="own", storage="sqlite:///own.db", direction="maximize")
study.optimize(objective, n_trials=4, callbacks=[lambda *_: print("called back")])
print("the end")
"""


def test_a_script_keeps_its_files_and_neither_its_callbacks_nor_its_end_are_run(yard):
    yard.write("tune.py", SCRIPT)
    yard("run", "tune.py")
    models = {path: path.read_text() for path in yard.dir.glob("model-*")}
    done = yard("confirm", "tune.py", "--top=2", "--seeds=2", "--workers=2", "--json")
    assert [None in each["values"] for each in json.loads(done.out)] == [False] * 2
    assert "called back" not in done.err
    assert len(models) == 4 and {path: path.read_text() for path in models} == models
    assert (yard.dir / "results.csv").read_text().split() == ["0", "1", "2", "3"]


def test_what_cannot_be_confirmed_is_refused_and_a_stock_study_is_not(yard):
    yard.write("tune.py", NOISY)
    assert "no database" in yard("confirm", "tune.py", code=2).err
    (yard.dir / "runs").mkdir()
    stock = optuna.create_study(storage=yard.url, study_name="tune")
    optuna.create_study(storage=yard.url, study_name="two", directions=["minimize"] * 2)
    assert "is complete yet" in yard("confirm", "tune.py", code=2).err
    assert "several objectives" in yard("confirm", "tune.py", "--study=two", code=2).err
    assert optuna.get_all_study_names(yard.url) == ["tune", "two"]
    stock.enqueue_trial({"x": 0}, user_attrs={"shift": -100})
    stock.optimize(lambda trial: trial.suggest_categorical("x", [0, 10, 20, 30]), n_trials=1)
    for x, report in ((20, 9.0), (30, 7.0), (10, float("nan"))):
        known = {"params": {"x": x}, "distributions": stock.trials[0].distributions}
        pruned = {"state": optuna.trial.TrialState.PRUNED, "intermediate_values": {1: report}}
        stock.add_trial(optuna.trial.create_trial(**known, **pruned))
    found = yard.json("confirm", "tune.py", "--top=2", "--seeds=2")
    assert [(each["number"], each["value"]) for each in found] == [(0, 0.0), (2, 7.0)]
    assert found[0]["mean"] < -90


TORCH_SEEDED_WITH_42 = """
from types import SimpleNamespace as Names

class Torch:
    initial_seed = manual_seed = lambda *_: 42
    utils = Names(hooks=Names(RemovableHandle=Names()))
"""


def test_runs_of_other_code_are_not_shared_and_other_ranks_are_refused(yard):
    reseeding = NOISY.replace(
        "    trial.report", "    sys.modules['torch'] = Torch\n    trial.report"
    )
    studied(yard, reseeding + TORCH_SEEDED_WITH_42)
    words = ("confirm", "tune.py", "--top=1", "--json", "--seeds=2")
    assert "--nproc-per-trial 1" in yard(*words, "--nproc-per-trial=2", code=2).err
    first = yard(*words)
    assert "seeded torch with 42" in first.err
    yard.write("tune.py", NOISY.replace("return x +", "return 100 + x +"))
    values = json.loads(first.out)[0]["values"]
    assert json.loads(yard(*words).out)[0]["values"] == pytest.approx([100 + v for v in values])
    yard.write("tune.py", f"# A comment.\n{(yard.dir / 'tune.py').read_text()}")
    assert "edited" not in yard(*words).err and len(yard.ledger()) == 4
    yard.write("other.py", "def objective(trial):\n    return 1 / 0")
    assert "No run gave a value" in yard("confirm", "other.py", "--top=1", "--seeds=1", code=1).err


def test_runs_with_other_arguments_are_no_check_of_luck(yard):
    yard.write(
        "tune.py",
        "import sys, random\ndef objective(trial): return random.random() + len(sys.argv)",
    )
    yard("run", "tune.py", "--direction", "minimize", "--trials", 1)
    assert "The study's value" in yard("confirm", "--seeds", 2).out
    assert "The study's value" not in yard("confirm", "tune.py", "--seeds", 2, "--", "--long").out
    yard("report")
    assert "flatter" in (yard.dir / "report.html").read_text()
