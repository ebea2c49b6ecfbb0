import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from overviews import busy, ended, study

from trialyard.hpo.analysis.eta import eta_text, study_eta, study_percent
from trialyard.storage.snapshots import Budget, Counts, LiveProgress, WorkerStatus

FULL = tuple(map(ended, range(10)))  # Each took 60 s for its 30 epochs.


def study_eta_seconds(overview):
    return (eta := study_eta(overview)) and eta.seconds


def study_eta_range(overview):
    return (eta := study_eta(overview)) and (eta.low, eta.high)


def at(id, epochs_done):
    """A worker whose epochs take 2 s, as everyone's have."""
    times = {"elapsed_seconds": 2.0 * epochs_done, "eta_seconds": 2.0 * (30 - epochs_done)}
    return busy(id, epoch=epochs_done + 1, step=0, epochs_no_improve=0, **times)


def eta(workers, *, trials=None, epochs=None, recent=FULL, **changes):
    done = sum(trial.state != "failed" for trial in recent)
    counts = Counts(complete=done, running=sum(w.activity is not None for w in workers))
    budget = Budget(trials=trials, epochs=epochs)
    return study_eta_seconds(study(workers, budget=budget, counts=counts, recent=recent, **changes))


@pytest.mark.parametrize(
    ("changes", "percent"),
    [
        ({}, 40),
        ({"budget": Budget(trials=10)}, 100),
        ({"budget": Budget()}, None),
        ({"budget": Budget(), "timeout_seconds": 100, "seconds_left": 75}, 25),
        ({"timeout_seconds": 100, "seconds_left": 75}, 40),
        ({"timeout_seconds": 100, "seconds_left": -5}, 100),
        ({"budget": Budget(trials=50, epochs=200), "epochs_spent": 150}, 75),
    ],
)
def test_the_percentage_follows_whatever_ends_first(changes, percent):
    assert study_percent(study(**changes)) == percent


def test_the_last_trials_end_with_the_slowest():
    assert eta([at(0, 25), at(1, 10)], trials=12) == pytest.approx(40)


def test_a_trial_in_its_third_fold_goes_on_as_those_did_that_came_as_far():
    recent = (*FULL, *(ended(n, "pruned", epochs_trained=10, seconds=20.0) for n in range(10, 20)))
    times = {"elapsed_seconds": 40.0, "eta_seconds": 20.0}
    worker = busy(0, fold=3, folds=3, epoch=1, epochs=10, step=0, **times)
    assert eta([worker], trials=21, recent=recent) == pytest.approx(20)


def test_the_next_trial_goes_to_the_worker_that_is_free_first():
    assert eta([at(0, 25), at(1, 10)], trials=13) == pytest.approx(10 + 60)


def test_twice_the_workers_halve_a_long_study():
    two, four = (eta([at(id, 0) for id in range(n)], trials=1010) for n in (2, 4))
    assert (two, four) == pytest.approx((30_000, 15_000), rel=0.01)


def test_before_any_trial_ends_the_running_ones_tell():
    assert eta([at(0, 10)], trials=3, recent=()) == pytest.approx(40 + 60 + 60)


def test_early_endings_shorten_new_trials_but_not_one_that_has_outlived_them():
    pruned = (ended(n, "pruned", epochs_trained=3, seconds=6.0) for n in range(10, 20))
    mixed = tuple(trial for pair in zip(FULL, pruned, strict=True) for trial in pair)
    assert eta([at(0, 10)], trials=21, recent=mixed) == pytest.approx(40)
    assert eta([at(0, 0)], trials=21, recent=mixed) == pytest.approx(33, rel=0.1)


def test_in_a_long_study_new_trials_take_as_long_as_the_latest():
    short = {"epochs_trained": 3, "seconds": 6.0}
    mixed = tuple(ended(n) if n % 2 else ended(n, "pruned", **short) for n in range(180, 200))
    idle, counts = [WorkerStatus(id=0, host="a")], Counts(complete=100, pruned=100)
    overview = study(idle, budget=Budget(trials=300), counts=counts, recent=mixed)
    assert study_eta_seconds(overview) == pytest.approx(3300, rel=0.1)


def test_failures_take_time_without_using_the_budget():
    mixed = tuple(ended(n, "failed" if n % 2 else "complete") for n in range(20))
    assert eta([at(0, 0)], trials=110, recent=mixed) == pytest.approx(12_000, rel=0.1)


def test_the_epoch_budget_and_the_timeout_end_it_sooner():
    worker = [at(0, 10)]
    assert eta(worker, trials=999, epochs=390, epochs_spent=310) == pytest.approx(40 + 120)
    assert 600 <= eta(worker, trials=999, timeout_seconds=900, seconds_left=600) <= 660
    assert eta(worker, trials=999, timeout_seconds=900, seconds_left=0) == pytest.approx(40)
    assert eta(worker, trials=11, timeout_seconds=900, seconds_left=600) == pytest.approx(40)


def test_an_objective_without_epochs_is_judged_by_time():
    worker = WorkerStatus(id=0, host="a", activity=LiveProgress(trial=10, elapsed_seconds=45.0))
    assert eta([worker], trials=12) == pytest.approx(15 + 60)


def test_it_is_unknown_without_workers_an_end_or_a_pace_and_zero_only_when_finished():
    silent = WorkerStatus(id=0, host="a", activity=LiveProgress(trial=0))
    assert eta([], trials=50) is None
    assert eta([at(0, 3)]) is None
    assert eta([silent], trials=1, recent=()) is None
    assert eta([], trials=10) == 0


def maybe(strategy):
    return st.none() | strategy


SECONDS, EPOCHS = maybe(st.floats(0, 1e6)), maybe(st.integers(0, 40))
ACTIVITIES = st.builds(
    LiveProgress,
    **dict.fromkeys(["epoch", "epochs", "step", "steps", "epochs_no_improve", "patience"], EPOCHS),
    **dict.fromkeys(["elapsed_seconds", "eta_seconds"], SECONDS),
)
ENDED = st.builds(
    ended,
    st.integers(0, 99),
    st.sampled_from(["complete", "pruned", "failed"]),
    seconds=SECONDS,
    epochs_trained=EPOCHS,
    epochs_planned=EPOCHS,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists(ACTIVITIES, min_size=1, max_size=3), st.lists(ENDED), EPOCHS, EPOCHS, SECONDS)
def test_while_a_trial_runs_it_is_unknown_or_above_zero(activities, recent, trials, epochs, left):
    workers = [WorkerStatus(id=0, host="a", activity=each) for each in activities]
    timeout = {"timeout_seconds": left and 1e6, "seconds_left": left}
    seconds = eta(workers, trials=trials, epochs=epochs, recent=recent, **timeout)
    assert seconds is None or 0 < seconds < math.inf


def test_a_cold_first_trial_and_one_that_hung_are_no_pattern():
    odd = tuple(ended(n, seconds={0: 600.0, 3: 900.0}.get(n, 60.0)) for n in range(50))
    calm = tuple(map(ended, range(50)))
    slow, usual = (eta([at(0, 0)], trials=150, recent=recent) for recent in (odd, calm))
    assert slow == pytest.approx(usual, rel=0.25)


def test_it_follows_a_change_of_pace():
    slowed = tuple(ended(n, seconds=30.0 if n < 30 else 60.0) for n in range(50))
    assert eta([at(0, 0)], trials=150, recent=slowed) == pytest.approx(6000, rel=0.1)


@pytest.mark.parametrize(("power", "tolerance"), [(0.9, 0.15), (0.5, 0.35)])
def test_trials_that_pruning_has_been_shortening_go_on_getting_shorter(power, tolerance):
    epochs = [300 * (n + 2) ** -power for n in range(100)]
    so_far = tuple(
        ended(n, "pruned", epochs_trained=round(e), epochs_planned=300, seconds=2.0 * round(e))
        for n, e in enumerate(epochs[:20])
    )
    idle, counts = [WorkerStatus(id=0, host="a")], Counts(complete=3, pruned=17)
    overview = study(idle, budget=Budget(trials=100), counts=counts, recent=so_far)
    assert study_eta_seconds(overview) == pytest.approx(2 * sum(epochs[20:]), rel=tolerance)


def test_trials_that_prune_themselves_without_an_epoch_promise_no_shorter_ones():
    blank = {"epochs_trained": None, "epochs_planned": None, "seconds": 1.0}
    so_far = tuple(ended(n, "complete" if n % 5 else "pruned", **blank) for n in range(10))
    idle, counts = [WorkerStatus(id=0, host="a")], Counts(complete=8, pruned=2)
    overview = study(idle, budget=Budget(trials=80), counts=counts, recent=so_far)
    assert study_eta_seconds(overview) == pytest.approx(70)


IDLE = (WorkerStatus(id=0, host="a"),)
MIXED = tuple(
    ended(n, "pruned", epochs_trained=2, seconds=4.0) if n % 5 else ended(n) for n in range(20)
)


def paused(number, epochs=2):
    trial = ended(number, "pruned", epochs_trained=epochs, seconds=2.0 * epochs)
    return replace(trial, state="waiting", outcome="paused")


def snapshot(workers, *, trials=None, epochs=None, recent=FULL, paused=(), **changes):
    states = [trial.state for trial in recent]
    counts = Counts(
        complete=states.count("complete"),
        pruned=states.count("pruned"),
        running=sum(worker.activity is not None for worker in workers),
        waiting=len(paused),
    )
    budget = Budget(trials=trials, epochs=epochs)
    return study(workers, budget=budget, counts=counts, recent=recent, paused=paused, **changes)


def width(overview):
    low, high = study_eta_range(overview)
    return high / low


@pytest.mark.parametrize("trials", [12, 13, 50, 5000])
def test_the_range_is_narrow_when_all_trials_take_the_same_time(trials):
    assert 1.05 < width(snapshot([at(0, 25), at(1, 10)], trials=trials)) < 1.2


def test_the_range_is_narrow_for_an_objective_without_epochs_whose_trials_are_alike():
    blank = {"epochs_trained": None, "epochs_planned": None}
    recent = tuple(ended(n, seconds=57.0 + n % 7, **blank) for n in range(10))
    assert width(snapshot(IDLE, trials=50, recent=recent)) < 1.2


def test_without_a_pruner_the_range_follows_how_much_trials_differ():
    uneven = tuple(ended(n, seconds=40.0 + 20 * (n % 3)) for n in range(20))
    alike, differing, pruned = (
        width(snapshot(IDLE, trials=50, recent=recent)) for recent in (FULL, uneven, MIXED)
    )
    assert alike < differing < 1.5 < 2 < pruned < 6


def test_at_first_the_range_allows_for_a_pruner_that_has_not_yet_acted():
    overview = snapshot([at(0, 10)], trials=50, recent=())
    assert study_eta_range(overview)[0] <= study_eta_seconds(overview) / 4


def test_the_last_trial_is_not_expected_to_outlast_its_own_epochs():
    low, high = study_eta_range(snapshot([at(0, 10)], trials=21, recent=MIXED))
    assert low < 20 and 40 <= high < 44


def test_the_range_of_a_timeout_begins_after_it_and_ends_within_a_trial():
    overview = snapshot([at(0, 3)], recent=MIXED, timeout_seconds=9000, seconds_left=6000)
    low, high = study_eta_range(overview)
    assert 6000 < low < 6005 and 6030 < high <= 6060


def test_a_long_budget_of_epochs_has_a_narrow_range_despite_pruning():
    overview = snapshot([at(0, 3)], recent=MIXED, epochs=5155, epochs_spent=155)
    low, high = study_eta_range(overview)
    assert 9000 < low < 10_000 < high < 11_000


def test_paused_trials_have_been_started_and_do_not_start_again():
    waiting = tuple(map(paused, range(10, 40)))
    assert study_eta_seconds(snapshot(IDLE, trials=41, paused=waiting)) < 60


def test_a_running_trial_may_be_paused_as_others_were():
    waiting = tuple(map(paused, range(10, 40)))
    assert study_eta_seconds(snapshot([at(0, 0)], trials=41, paused=waiting)) < 40


def test_paused_trials_leave_work_when_no_new_one_may_start():
    low, high = study_eta_range(snapshot(IDLE, trials=12, paused=(paused(10), paused(11, 10))))
    assert 0 < low < high <= 40


def test_with_no_complete_trial_the_furthest_paused_one_is_trained_to_its_end():
    overview = snapshot(IDLE, trials=2, recent=(), paused=(paused(0), paused(1, 10)))
    assert study_eta_seconds(overview) == pytest.approx(40)


def test_a_spent_budget_is_not_the_end_while_trials_are_paused():
    spent = {"epochs": 300, "epochs_spent": 302}
    assert study_eta_range(snapshot(IDLE, **spent, paused=(paused(10),))) is None
    assert study_eta_range(snapshot(IDLE, **spent)) == (0, 0)
    assert eta_text(snapshot(IDLE, **spent)) is None


def test_a_range_whose_ends_read_the_same_is_one_figure():
    assert eta_text(snapshot([at(0, 29)], trials=11)) == "2s"


PAUSED = ENDED.map(lambda trial: replace(trial, state="waiting", outcome="paused"))


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(
    st.lists(maybe(ACTIVITIES), min_size=1, max_size=3),
    st.lists(ENDED),
    st.lists(PAUSED, min_size=1),
    *(EPOCHS, EPOCHS, SECONDS),
)
def test_while_trials_are_paused_the_range_is_above_zero_and_holds_the_eta(
    activities, recent, waiting, trials, epochs, left
):
    workers = [WorkerStatus(id=0, host="a", activity=each) for each in activities]
    limits = {"trials": trials, "epochs": epochs, "timeout_seconds": 1e6, "seconds_left": left}
    overview = snapshot(workers, recent=recent, paused=waiting, **limits)
    seconds, bounds = study_eta_seconds(overview), study_eta_range(overview)
    assert (seconds is None) == (bounds is None)
    assert bounds is None or 0 < bounds[0] <= seconds <= bounds[1] < math.inf
