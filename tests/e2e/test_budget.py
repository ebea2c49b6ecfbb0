import re
from collections import Counter

import optuna
import pytest
from objectives import HOLD, PLAIN, QUICK, story
from optuna.trial import TrialState
from yard import wait_until

RUN = ("run", "tune.py", "--direction", "minimize")


def distinct(trials):
    return len({tuple(trial.params.items()) for trial in trials})


def test_four_runners_of_four_workers_run_the_budget_exactly_and_once(yard):
    # Every worker takes a trial before any ends, so all sixteen are known to have worked.
    yard.write("tune.py", HOLD + QUICK.replace("    with", "    hold('all')\n    with"))
    (yard.dir / "runs").mkdir()
    (yard.dir / "runs/studies.db").touch()
    yard.hold("all")
    command = (*RUN, "--trials", 50, "--seed", 7, "--workers", 4)
    runners = [yard.start(*command) for _ in range(4)]
    yard.held("all")
    wait_until(lambda: len(yard.trials()) == 16)
    yard.release("all")
    for runner in runners:
        assert not re.search("Traceback|Error|died", runner.finish().err)
    trials = yard.trials()
    assert [trial.state for trial in trials] == [TrialState.COMPLETE] * 50
    assert distinct(trials) == 50
    assert {trial.user_attrs["yard:worker"] for trial in trials} == set(range(16))
    yard(*command)
    assert sorted(yard.ledger()) == [(number,) for number in range(50)]


def test_queued_trials_each_run_once(any_yard):
    yard = any_yard
    yard.write("tune.py", QUICK)
    study = optuna.create_study(storage=yard.url, study_name="tune")
    for number in range(40):
        study.enqueue_trial({"x": number / 10, "y": 0.0})
    yard("run", "tune.py", "--trials", 40, "--workers", 4)
    assert [trial.params["x"] for trial in yard.trials()] == [n / 10 for n in range(40)]
    assert sorted(yard.ledger()) == [(number,) for number in range(40)]


CELLS = """
import optuna, time

def grid():
    return optuna.samplers.GridSampler({"a": range(5), "b": range(8)}, seed=3)

def objective(trial):
    a = trial.suggest_int("a", 0, 4)
    time.sleep(0.02)
    b = trial.suggest_int("b", 0, 7)
    time.sleep(0.2)
    return a + b
"""


@pytest.mark.parametrize("sampler", ["tune.py:grid", "brute-force"])
def test_a_search_of_forty_cells_on_eight_workers_runs_forty(yard, sampler):
    yard.write("tune.py", CELLS)
    yard(*RUN, "--sampler", sampler, "--workers", 8)
    trials = yard.trials()
    assert len(trials) == distinct(trials) == 40
    assert len({trial.user_attrs["yard:worker"] for trial in trials}) > 1
    yard(*RUN, "--sampler", sampler, "--trials", 99)
    assert len(yard.trials()) == 40


def test_brute_force_covers_a_conditional_space(yard):
    yard.write(
        "tune.py",
        """
        def objective(trial):
            depth = trial.suggest_int("depth", 0, 2)
            return sum(trial.suggest_categorical(f"w{i}", [1, 2, 3]) for i in range(depth))
        """,
    )
    yard(*RUN, "--sampler", "brute-force", "--workers", 3)
    assert len(yard.trials()) == distinct(yard.trials()) == 1 + 3 + 9


@pytest.mark.parametrize("sampler", ["tpe", "random", "qmc", "cmaes"])
def test_a_seeded_stock_sampler_gives_workers_and_restarts_different_draws(yard, sampler):
    yard.write("tune.py", QUICK)
    yard(*RUN, "--sampler", sampler, "--seed", 1, "--trials", 3)
    yard(*RUN, "--trials", 24, "--workers", 2)
    assert distinct(yard.trials()) == 24


def test_one_worker_with_one_seed_gives_the_same_study_twice(yard):
    yard.write(
        "tune.py",
        """
        import random, numpy, optuna

        def objective(trial):
            x = trial.suggest_float("x", 0, 1)
            for epoch in range(9):
                trial.report(value := x + random.random() * numpy.random.rand(), epoch)
                if trial.should_prune():
                    raise optuna.TrialPruned
            return value
        """,
    )
    for name, seed in (("a", 5), ("b", 5), ("c", 6)):
        yard(*RUN, "--trials", 25, "--seed", seed, "--study", name)
    assert story(yard.trials("a")) == story(yard.trials("b")) != story(yard.trials("c"))


def test_a_larger_budget_raises_it_and_a_smaller_one_says_so(yard):
    yard.write("tune.py", QUICK)
    yard(*RUN, "--trials", 3)
    yard("run", "tune.py", "--trials", 5)
    assert "stays at 5 trials" in yard("run", "tune.py", "--trials", 2).err
    assert len(yard.trials()) == yard.json("status")["budget"] == 5


def test_no_trial_starts_once_the_epochs_are_spent(yard):
    yard.write("tune.py", PLAIN)
    yard.hold("1-2")
    run = yard.start(*RUN, "--total-epochs", 10)
    yard.held("1-2")
    assert yard.json("status")["percent"] == 50.0
    yard.release("1-2")
    run.finish()
    assert (len(yard.trials()), yard.json("status")["epochs_spent"]) == (3, 12)


def test_the_timeout_counts_from_the_first_trial_and_lets_it_finish(yard):
    yard.write("tune.py", PLAIN + "time.sleep(1.5)\n")
    yard.hold("0-2")
    run = yard.start(*RUN, "--timeout", "1s")
    yard.held("0-2")
    # Until a heartbeat names the trial, the stored deadline is from before the clock started.
    wait_until(lambda: [worker["trial"] for worker in yard.json("status")["workers"]] == [0])
    wait_until(lambda: yard.json("status")["percent"] == 100.0)
    yard.release("0-2")
    run.finish()
    assert [trial.state for trial in yard.trials()] == [TrialState.COMPLETE]


def test_run_waits_for_other_runners_unless_told_not_to(yard):
    yard.write("tune.py", PLAIN)
    yard.hold("0-1")
    first = yard.start(*RUN, "--trials", 3)
    yard.held("0-1")
    assert "Other runners hold" in yard("run", "tune.py", "--no-wait").out
    waiting = yard.start("run", "tune.py")
    wait_until(lambda: len(yard.json("status")["workers"]) == 2)
    assert waiting.poll() is None
    yard.release("0-1")
    first.finish(), waiting.finish()
    assert yard.json("status")["counts"]["complete"] == 3


def test_a_stock_worker_works_beside_ours_and_is_left_alone(any_yard):
    yard = any_yard
    yard.write("tune.py", PLAIN)
    yard.hold("0-2")
    run = yard.start(*RUN, "--trials", 6, "--lease-timeout", 1)
    yard.held("0-2")
    stock = optuna.load_study(study_name="tune", storage=yard.url)
    assert list(stock.trials[0].intermediate_values) == [1]
    slow = stock.ask()
    stock.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=2)
    stock.enqueue_trial({"x": 0.25})
    yard.release("0-2")
    run.finish()
    states = Counter(trial.state for trial in stock.trials)
    assert states == {TrialState.COMPLETE: 6, TrialState.RUNNING: 1}
    assert stock.trials[4].value == 0.25
    assert stock.tell(slow, 1.0).state is TrialState.COMPLETE
