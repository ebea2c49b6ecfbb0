"""Pausing, several objectives, ``--from`` and ``--baseline`` under the real command."""

import csv
import io
import shutil
import signal
from collections import Counter

import optuna
import pytest
from objectives import PAUSABLE, PLAIN, story
from optuna.trial import TrialState
from training import scalars
from yard import is_gone, wait_until

WITH_TENSORBOARD = ("run", "tune.py", "--direction", "minimize", "--seed", 1)
RUN = (*WITH_TENSORBOARD, "--no-tensorboard")


def paused(yard, name=None):
    return [t for t in yard.trials(name) if t.user_attrs.get("yard:outcome") == "paused"]


def resumed(yard, name=None):
    return [
        trial
        for trial in yard.trials(name)
        if trial.last_step > trial.system_attrs.get("yard:paused_at", trial.last_step)
    ]


def hold_with_some_paused(yard, *flags, command=RUN):
    yard.hold("9-1")
    run = yard.start(*command, *flags)
    yard.held("9-1")
    assert paused(yard)
    return run


def test_the_budget_is_exact_and_a_resumed_curve_equals_its_unpaused_one(any_yard):
    yard = any_yard
    yard.write("tune.py", PAUSABLE)
    # With two workers, chance decides whether any trial is resumed. With one, the seed does.
    yard(*WITH_TENSORBOARD, "--total-epochs", 90)
    assert resumed(yard)  # Later, that trial may be paused again at its last epoch.
    budget = len(yard.trials()) + 12
    done = yard(*WITH_TENSORBOARD, "--trials", budget, "--total-epochs", 10_000, "--workers", 2)
    trials = yard.trials()
    assert {trial.state for trial in trials} == {TrialState.COMPLETE, TrialState.PRUNED}
    assert (len(trials), max(Counter(yard.ledger()).values())) == (budget, 1)
    assert "Warning" not in done.err
    for trial in trials:
        assert trial.state is TrialState.COMPLETE or trial.user_attrs["yard:reason"]
        assert any(yard.folder(trial).glob("*.result"))
        assert len(scalars(yard.folder(trial))["loss/val"]) == trial.last_step

    calm = optuna.create_study(storage=yard.url, study_name="calm")
    for trial in trials:
        calm.enqueue_trial(trial.params)
    yard(*RUN, "--study", "calm", "--pruner", "none", "--trials", budget)
    for trial, whole in zip(trials, yard.trials("calm"), strict=True):
        assert trial.intermediate_values.items() <= whole.intermediate_values.items()


def test_one_worker_repeats_its_study_through_interruptions(yard):
    yard.write("tune.py", PAUSABLE)
    flags = ("--total-epochs", 90)
    yard(*RUN, *flags, "--study", "calm")
    trial = resumed(yard, "calm")[0]
    points = {(trial.number, trial.system_attrs["yard:paused_at"] + 1), (3, 1)}
    for number, (at, epoch) in zip(
        (signal.SIGKILL, signal.SIGTERM), sorted(points, key=yard.ledger().index), strict=True
    ):
        yard.hold(f"{at}-{epoch}")
        run = yard.start(*RUN, *flags)
        yard.held(f"{at}-{epoch}")
        run.send_signal(number)
        wait_until(lambda run=run: "Stopping" in run.err or run.poll())
        yard.release(f"{at}-{epoch}")
        run.finish(None)
    yard(*RUN)
    assert story(yard.trials("tune")) == story(yard.trials("calm"))
    assert not paused(yard, "tune")


def test_paused_trials_are_shown_and_stay_paused_after_a_stop(yard):
    yard.write("tune.py", PAUSABLE)
    run = hold_with_some_paused(yard, "--trials", 30, "--max-paused", 3)
    numbers = [trial.number for trial in paused(yard)]
    assert yard.json("status")["paused"] == len(numbers) <= 3
    assert f"{len(numbers)} paused" in yard("status").out
    exported = csv.DictReader(io.StringIO(yard("export").out))
    assert [int(row["number"]) for row in exported if row["outcome"] == "paused"] == numbers
    assert "# Paused after epoch" in yard("logs", numbers[0]).out
    stock = optuna.load_study(study_name="tune", storage=yard.url).trials
    assert {stock[number].state for number in numbers} == {TrialState.WAITING}
    yard("stop")
    wait_until(lambda: "Stopping" in run.err)
    yard.release("9-1")
    assert f"{len(paused(yard)) if run.finish() else 0} paused" in run.out
    assert paused(yard) and "] paused after" in run.err


def test_paused_trials_are_pruned_when_the_time_is_up(yard):
    yard.write("tune.py", PAUSABLE)
    run = hold_with_some_paused(yard, command=WITH_TENSORBOARD)
    run.kill()
    waiting = paused(yard)
    yard.release("9-1")
    yard(*WITH_TENSORBOARD, "--timeout", 0.001)
    for trial in (yard.trials()[each.number] for each in waiting):
        assert (trial.state, trial.user_attrs["yard:outcome"]) == (TrialState.PRUNED, "pruned")
        assert any(yard.folder(trial).glob("*.result"))
    assert all(trial.state.is_finished() for trial in yard.trials())


def test_a_worker_that_cannot_reach_a_checkpoint_leaves_that_trial_alone(yard):
    yard.write("tune.py", PAUSABLE)
    run = hold_with_some_paused(yard, "--trials", 20)
    worker = yard.held("9-1")
    run.kill()
    yard.release("9-1")
    wait_until(lambda: is_gone(worker), "the worker to end")  # It may yet pause its own trial.
    waiting = paused(yard)
    elsewhere = (*RUN, "--storage", yard.url, "--dir", "elsewhere")
    assert "is paused and hopeful, but its folder" in yard(*elsewhere, code=1).err
    for trial in waiting:  # That says that their files are gone for good.
        (yard.dir / "elsewhere" / trial.user_attrs["yard:dir"]).mkdir(exist_ok=True)
    yard(*elsewhere)
    trials = yard.trials()
    assert sum(trial.state.is_finished() for trial in trials) == len(trials) == 20
    for before in waiting:
        assert trials[before.number].intermediate_values == before.intermediate_values
    shutil.rmtree(yard.dir / "elsewhere")


def ever_paused(yard):
    return [trial for trial in yard.trials() if "yard:paused_at" in trial.system_attrs]


def test_no_pause_is_stored_and_pause_overrules_it_and_neither_is_talked_about(yard):
    yard.write("tune.py", PAUSABLE)
    quiet = yard(*RUN, "--no-pause", "--total-epochs", 20), yard(*RUN, "--total-epochs", 40)
    assert not ever_paused(yard) and not any("pause" in done.err for done in quiet)
    yard(*RUN, "--pause", "--total-epochs", 70)
    assert ever_paused(yard)
    assert not any("yard:epoch_seconds" in trial.user_attrs for trial in yard.trials())


SLOW_TO_RESUME = PAUSABLE.replace(
    "    with trialyard",
    '    __import__("time").sleep(0.3 * ("yard:epoch" in trial.user_attrs))\n    with trialyard',
)


def test_after_a_costly_pause_the_study_pauses_no_more_until_it_is_told_to(yard):
    lowered = "import trialyard.hpo.pausing\ntrialyard.hpo.pausing.COSTLY_SECONDS = 0.25\n"
    yard.write("tune.py", lowered + SLOW_TO_RESUME)
    assert yard(*RUN, "--total-epochs", 90).err.count("pauses no more trials: a pause took") == 1
    before = len(ever_paused(yard))
    assert "pauses no more" not in yard(*RUN, "--total-epochs", 130).err
    assert len(ever_paused(yard)) == before
    yard(*RUN, "--pause", "--total-epochs", 170)
    assert len(ever_paused(yard)) > before


def test_a_set_up_that_cannot_run_twice_ends_the_pausing(yard):
    once = '    open(f"made-{trial.number}", "x").close()\n    with trialyard'
    yard.write("tune.py", PAUSABLE.replace("    with trialyard", once))
    assert yard(*RUN, "--total-epochs", 90, code=None).err.count("as its set-up ran again") == 1


def test_a_paused_trial_finishes_its_finally_and_never_reads_another_trials_file(yard):
    script = """
        import os, pathlib, trialyard

        def objective(trial):
            trial.suggest_float("x", 0, 1)
            x = 0.3 + trial.number * 7 % 20 / 1000  # So close that paused trials stay hopeful.
            file = pathlib.Path(f"best{trial.number}")
            for others in pathlib.Path().glob("best*") if trial.number == 10 else ():
                others.write_text("10")
            assert os.environ.setdefault("OPEN_RUN", str(trial.number)) == str(trial.number)
            try:
                with trialyard.observe(trial, epochs=8) as run:
                    for epoch in run.epochs():
                        if epoch == 1:
                            file.write_text(str(trial.number))
                        run.report((x - 0.3) ** 2 + 1 / epoch)
                assert file.read_text() == str(trial.number)
                return run.best
            finally:
                trial.set_user_attr("closed", True)
                del os.environ["OPEN_RUN"]
    """
    yard.write("tune.py", script)
    done = yard(*RUN, "--trials", 20)
    assert "another trial has written best" in done.err
    assert TrialState.FAIL not in {trial.state for trial in yard.trials()}


def test_a_resumed_trial_that_must_start_again_takes_back_the_lines_from_before_its_pause(yard):
    shares = """    if "yard:epoch" in trial.user_attrs:
        global calls
        calls += 1
    with trialyard"""
    yard.write("tune.py", PAUSABLE.replace("    with trialyard", shares) + "calls = 0\n")
    done = yard(*RUN, "--total-epochs", 150, "--workers", 2)
    assert "Trials that overlapped start again" in done.err
    assert max(Counter(yard.ledger()).values()) == 1
    assert not any((yard.folder(trial) / "undo").exists() for trial in yard.trials())


def test_paused_trials_hold_no_more_bytes_than_the_bound(yard):
    lowered = "import trialyard.hpo.pausing\ntrialyard.hpo.pausing.MAX_PAUSED_BYTES = 700_000\n"
    ballast = '    (trialyard.trial_dir(trial) / "ballast").write_bytes(bytes(200_000))\n'
    ballast += "    with trialyard"
    yard.write("tune.py", lowered + PAUSABLE.replace("    with trialyard", ballast))
    run = hold_with_some_paused(yard, "--total-epochs", 900)
    assert len(ever_paused(yard)) > len(paused(yard)) == 3
    run.kill()


TWO_OBJECTIVES = """
import optuna, trialyard

def plain(trial):
    size, floor = trial.suggest_int("size", 1, 4), trial.suggest_float("floor", 0, 1)
    trialyard.set_objective(trial, 0, size)
    for epoch in range(1, 11):
        trial.report(accuracy := size / 9 - floor - 1 / epoch, epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return size, accuracy

def observed(trial):
    size, floor = trial.suggest_int("size", 1, 4), trial.suggest_float("floor", 0, 1)
    trialyard.set_objective(trial, 0, size)
    with trialyard.observe(trial, epochs=10, tensorboard=False) as run:
        for epoch in run.epochs():
            run.report(size / 9 - floor - 1 / epoch)
    return size, run.best
"""


@pytest.mark.parametrize("function", ["plain", "observed"])
def test_with_two_objectives_trials_are_cut_short_and_the_front_is_completed(yard, function):
    yard.write("tune.py", TWO_OBJECTIVES)
    directions = ("--direction", "minimize", "--direction", "maximize")
    flags = ("--sampler", "tpe", "--seed", 1, "--trials", 16)
    yard("run", f"tune.py:{function}", *directions, *flags)
    trials = yard.trials()
    assert bool(ever_paused(yard)) == (function == "observed")
    assert any(t.state is TrialState.PRUNED and t.user_attrs["yard:epoch"] < 6 for t in trials)
    best = max(trials, key=lambda trial: trial.params["size"] / 9 - trial.params["floor"])
    assert best.values[1] == best.user_attrs["yard:best"]


def test_a_study_with_a_limit_of_time_measures_its_trials(yard):
    yard.write("tune.py", PAUSABLE)
    yard(*RUN, "--trials", 1, "--timeout", "1h")
    (trial,) = yard.trials()
    assert trial.user_attrs["yard:epoch_seconds"] > 0 and "yard:start_seconds" in trial.user_attrs


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--pause", "--pruner", "median"], "needs the curve pruner"),
        (["--no-pause", "--max-paused", 3], "pauses no trials"),
        (["--from", "nothing"], "names no study"),
        (["--baseline", "x"], "not NAME=VALUE"),
    ],
)
def test_flags_that_cannot_work_leave_no_study(yard, flags, message):
    yard.write("tune.py", PLAIN)
    assert message in yard(*RUN, *flags, code=2).err
    assert not yard.trials()


PRUNES_ALL = """
import os, optuna

class Always(optuna.pruners.BasePruner):
    def prune(self, study, trial):
        return trial.number > 0 or "yard:baseline" in trial.user_attrs

def always():
    return Always()

def objective(trial):
    x = trial.suggest_float("x", 0, float(os.environ.get("HIGH", 1)))
    kind = trial.suggest_categorical("kind", os.environ.get("KINDS", "a b").split())
    width = trial.suggest_int("width", 1, 100)
    trial.report(x, 1)
    if trial.should_prune():
        raise optuna.TrialPruned
    return -x
"""


def test_the_baseline_and_protected_trials_are_never_pruned_and_are_compared(yard):
    yard.write("tune.py", PRUNES_ALL)
    flags = ("--pruner", "tune.py:always", "--baseline", "x=0.5")
    first = yard(*RUN, *flags, "--trials", 2)
    assert "lacks: 'kind', 'width'" in first.err
    assert "No trial has beaten it" in first.out
    yard("enqueue", "x=0.75", "--no-prune")
    assert (
        "trial 0, gave -0.5. Trial 2 is better by 0.25 (50.0%)"
        in yard(*RUN, *flags, "--trials", 4).out
    )
    assert [trial.state.name[0] for trial in yard.trials()] == list("CPCP")


def test_an_earlier_studys_best_settings_come_first_as_far_as_they_fit(yard):
    yard.write("tune.py", PRUNES_ALL)
    yard(*RUN, "--pruner", "none", "--trials", 8)
    best = sorted(yard.trials(), key=lambda trial: trial.value)[:3]
    narrower = {"HIGH": str(best[1].params["x"]), "KINDS": "c d"}
    for trials in (4, 5):
        yard(*RUN, "--study", "new", "--from", "tune", "--trials", trials, env=narrower)
    new = yard.trials("new")
    assert [t.user_attrs.get("yard:from_trial") for t in new] == [
        *(t.number for t in best),
        None,
        None,
    ]
    assert [t.params["width"] for t in new[:3]] == [t.params["width"] for t in best]
    assert [a.params["x"] == b.params["x"] for a, b in zip(new, best, strict=False)] == [
        False,
        True,
        True,
    ]
    assert {trial.params["kind"] for trial in new} <= {"c", "d"}


@pytest.mark.parametrize("sampler", ["GridSampler({'x': range(8)})", "BruteForceSampler()"])
def test_a_study_over_a_list_of_settings_ends_with_each_tried_once(yard, sampler):
    script = f"""
        import optuna, torch, trialyard

        def objective(trial):
            x = trial.suggest_int("x", 0, 7)
            saved = {{"optimizer": torch.optim.SGD([torch.ones(1)])}}
            with trialyard.observe(trial, epochs=9, checkpoint=saved, tensorboard=False) as run:
                for epoch in run.epochs():
                    run.report(x + 1 / epoch)
            return run.best

        optuna.create_study(sampler=optuna.samplers.{sampler}).optimize(objective)
    """
    yard.write("tune.py", script)
    yard("run", "tune.py", "--pruner", "curve")
    assert sorted(trial.params["x"] for trial in yard.trials()) == list(range(8))
    assert yard.json("best")["params"] == {"x": 0}


def test_with_a_wrong_dir_the_paused_trials_are_not_given_up(yard):
    yard.write("tune.py", PAUSABLE)
    yard.hold("3-1")
    run = yard.start(*RUN, "--total-epochs", 900)
    yard.held("3-1")
    run.terminate()
    wait_until(lambda: "Stopping" in run.err)
    yard.release("3-1")
    run.finish(143)
    before = {trial.number for trial in paused(yard)}
    assert before
    elsewhere = ("--storage", yard.url, "--dir", "other", "--trials", len(before))
    assert "stays paused" in yard(*RUN, *elsewhere, code=1).err
    assert {trial.number for trial in paused(yard)} == before


def test_a_baseline_that_has_failed_is_still_the_baseline_when_it_is_tried_again(yard):
    yard.write(
        "tune.py", "def objective(trial):\n    return trial.suggest_int('x', 0, 1) / trial.number"
    )
    yard(*RUN, "--baseline", "x=1", "--max-failures", 1, code=1)
    yard("retry", 0)
    assert "The baseline, trial 1, gave 1" in yard(*RUN, "--trials", 2).out


def test_a_study_of_counted_trials_resumes_some_and_their_set_ups_say_so(yard):
    noting = """    with open("starts", "a") as file:
        print(trial.number, file=file)
    with trialyard"""
    yard.write("tune.py", PAUSABLE.replace("    with trialyard", noting))
    yard(*RUN, "--trials", 24)
    again = {number for (number,), count in Counter(yard.ledger("starts")).items() if count > 1}
    assert again and again >= {trial.number for trial in resumed(yard)}


def test_a_pause_does_not_show_in_the_parameters_or_the_best_value(yard):
    script = """
        import trialyard
        def objective(trial):
            x = trial.suggest_float("x", 0, 1)
            assert list(trial.params) == list(trial.distributions) == ["x"]
            assert trial.number == 0 or trial.study.best_value > 0
            with trialyard.observe(trial, epochs=10) as run:
                for epoch in run.epochs():
                    if epoch == 1: trial.suggest_int("late", 1, 2)
                    run.report(x + trial.params["late"] / 100 + 1 / epoch)
            return run.best
    """
    yard.write("tune.py", script)
    yard(*RUN, "--total-epochs", 120, "--workers", 1)
    assert resumed(yard) and TrialState.FAIL not in {trial.state for trial in yard.trials()}


@pytest.mark.parametrize("workers", [1, 2])
def test_a_finally_records_each_trial_once(yard, workers):
    script = """
        import optuna, trialyard
        ended = []
        def objective(trial):
            x = trial.suggest_float("x", 0, 1)
            try:
                with trialyard.observe(trial, epochs=10) as run:
                    for epoch in run.epochs():
                        run.report(x + 1 / epoch)
            finally:
                ended.append(trial.number)
            return run.best
        optuna.create_study().optimize(objective, n_trials=20)
        print(ended == list(range(20)))
    """
    yard.write("tune.py", script)
    assert yard(*RUN, "--workers", workers).out == "True\n"
