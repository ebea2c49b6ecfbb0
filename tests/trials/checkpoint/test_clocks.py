"""A trial that times itself counts all its epochs, and not the time for which it was stopped."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from timeit import default_timer as timer

import optuna
import pytest
from training import Ledger, attempt, quick_fit

import trialyard
from trialyard.trials.checkpoint import clocks
from trialyard.trials.context import Interrupted

HOUR = 3600
STUDY_BEGAN = time.time()


@pytest.fixture
def resumed(tmp_path, monkeypatch):
    """Runs an objective in two attempts. To the first, each reading seems an hour older."""

    def run(objective, stop_at_check=3):
        stock = clocks.ClockReadings.state_dict
        with monkeypatch.context() as patch:
            older = lambda self: {place: age + HOUR for place, age in stock(self).items()}  # noqa: E731
            patch.setattr(clocks.ClockReadings, "state_dict", older)
            with attempt(tmp_path, stop_at_check=stop_at_check), suppress(Interrupted):
                objective(optuna.create_study().ask())
                raise AssertionError("It was not interrupted.")
        with attempt(tmp_path):
            return objective(optuna.create_study().ask())

    return run


def hours(seconds):
    return round(seconds / HOUR)


class Stopwatch:
    def __init__(self):
        self.began: float = time.perf_counter()

    def seconds(self):
        return time.perf_counter() - self.began


class Decay:
    def __init__(self, began):
        self.began = began


def test_readings_of_each_clock_keep_their_age(resumed):
    def since(then):
        return time.time() - then

    def train(trial, given, watch):
        last, stats = None, {"began": timer()}
        with trialyard.observe(trial, epochs=4) as run:
            for epoch in run.epochs():
                if epoch == 1:
                    last = time.monotonic()
        return [since(given), watch.seconds(), time.monotonic() - last, timer() - stats["began"]]

    def objective(trial):
        start, date = time.time(), datetime.now(UTC)
        deadline = start + 3 * HOUR
        outer = {"start": time.time()}
        ages = train(trial, start, Stopwatch())
        ages += [
            time.time() - outer["start"],
            since(start),
            (datetime.now(UTC) - date).total_seconds(),
        ]
        return list(map(hours, ages)), hours(deadline - time.time())

    assert resumed(objective) == ([1] * 7, 2)


class Timer:
    def tic(self):
        self.started = time.time()

    def toc(self):
        return time.time() - self.started


def test_a_reading_that_an_object_first_takes_in_the_loop_keeps_its_age(resumed):
    def objective(trial):
        timer = Timer()
        with trialyard.observe(trial, epochs=4) as run:
            for epoch in run.epochs():
                if epoch == 1:
                    timer.tic()
        return hours(timer.toc())

    assert resumed(objective) == 1


def now_in_ms():
    return int(round(time.time() * 1000))  # noqa: RUF046


def test_a_scaled_reading_keeps_its_age(resumed):
    def objective(trial):
        ms, minutes, whole = 1e3 * time.perf_counter(), time.time() / 60, int(time.time())
        us, helped, since_1970 = time.time_ns() // 1000, now_in_ms(), datetime.now().timestamp()
        folder = int(time.time())
        with trialyard.observe(trial, epochs=4) as run:
            for _ in run.epochs():
                pass
        ages = [time.perf_counter() - ms / 1e3, time.time() - 60 * minutes, time.time() - whole]
        ages += [time.time() - us / 1e6, (now_in_ms() - helped) / 1e3, time.time() - since_1970]
        return [*map(hours, ages), hours(time.time() - int("%d" % folder))]  # noqa: UP031

    assert resumed(objective) == [1] * 6 + [0]


def test_the_time_around_fit_includes_the_earlier_attempt(resumed):
    def objective(trial):
        seconds = time.time()
        quick_fit(trial)
        seconds = time.time() - seconds
        return hours(seconds)

    assert resumed(objective, 6) == 1


def test_the_time_around_folds_includes_those_that_had_finished(resumed):
    def objective(trial):
        start = timer()
        trialyard.cross_validate(trial, float, folds=4)
        return hours(timer() - start)

    assert resumed(objective) == 1


def test_a_duration_a_time_stamp_and_the_studys_own_start_are_left_alone(resumed):
    def objective(trial):
        stamp, loading = time.time(), timer()
        loading = timer() - loading
        made.append((f"{stamp}", f"{loading}"))
        with trialyard.observe(trial, epochs=4) as run:
            for _ in run.epochs():
                assert hours(time.time() - STUDY_BEGAN) == 0
        return f"{stamp}", f"{loading}"

    made = Ledger()
    assert resumed(objective) == made[-1]


def test_other_numbers_under_a_readings_name_are_left_alone(resumed):
    def objective(trial):
        watch, decay, labels = Stopwatch(), Decay(1.0), [{"began": 1.5}]
        with trialyard.observe(trial, epochs=4) as run:
            for _ in run.epochs():
                pass
        return hours(watch.seconds()), decay.began, labels

    assert resumed(objective) == (1, 1.0, [{"began": 1.5}])


def test_a_reading_that_names_a_folder_keeps_naming_it(resumed, tmp_path):
    def objective(trial):
        launched = time.time()
        (tmp_path / f"{launched}").mkdir()
        with trialyard.observe(trial, epochs=4) as run:
            for _ in run.epochs():
                (tmp_path / f"{launched}" / "seconds").write_text(str(time.time() - launched))
        return "done"

    assert resumed(objective) == "done"


@dataclass
class Budget:
    opened: float = field(default_factory=time.time)


def test_a_reading_that_a_dataclass_takes_by_default_keeps_its_age(resumed):
    def objective(trial):
        budget = Budget()
        with trialyard.observe(trial, epochs=4) as run:
            for _ in run.epochs():
                pass
        return hours(time.time() - budget.opened)

    assert resumed(objective) == 1
