import math

import optuna
import pytest
from optuna.trial import TrialState

from trialyard import set_objective
from trialyard.hpo import CurvePruner, CurveSampler
from trialyard.hpo.pausing import BudgetLeft, PauseScheduler, Plan
from trialyard.hpo.policy import history
from trialyard.storage import Storage, attrs
from trialyard.trials.context import Decision

EPOCHS = 20


def crossing(x, y):
    """Some good settings start slowly."""
    return [(x - 0.3) ** 2 + (0.5 + y) / epoch**1.5 for epoch in range(1, EPOCHS + 1)]


class Runner:
    """Does what the runner does with the scheduler's answers. Workers take turns."""

    def __init__(self, *, trials=None, epochs=None, workers=1, sign=1, storage=None, **options):
        self.study = optuna.create_study(
            storage=storage,
            directions=["minimize" if sign == 1 else "maximize"] * (1 + ("size_of" in options)),
            sampler=options.get("sampler") or CurveSampler(0),
            pruner=CurvePruner(),
        )
        self.storage, self.sign, self.workers = self.study._storage, sign, workers
        self.trials, self.epochs, self.options = trials, epochs, options
        budget = {"trials": trials, "epochs": epochs}
        self.storage.set_study_system_attr(self.study._study_id, attrs.BUDGET, budget)
        self.scheduler = PauseScheduler(options.get("max_paused", 50))
        self.length = options.get("length", EPOCHS)
        self.running, self.paused, self.log = [], {}, []
        self.started = self.spent = self.resumes = self.most_paused = 0

    def budget(self):
        if self.options.get("forgetful"):
            history._caches.clear()
        return BudgetLeft(
            trials=self.trials and self.trials - self.started,
            epochs=self.epochs and self.epochs - self.spent,
            workers=self.workers,
            seconds=self.options.get("seconds"),
        )

    def move(self, trial, state, outcome):
        trial.set_user_attr(attrs.OUTCOME, outcome)
        self.storage.set_trial_state_values(trial._trial_id, state)

    def prune(self, reasons):
        for number, reason in reasons.items():
            assert reason and "\n" not in reason
            trial, _ = self.paused.pop(number)
            self.move(trial, TrialState.RUNNING, "pruned")
            self.study.tell(trial, state=TrialState.PRUNED)

    def claim(self):
        budget = self.budget()
        plan = self.scheduler.next_work(self.study, budget, self.options.get("reachable", anywhere))
        self.prune(plan.prune)
        if plan.resume is not None:
            self.running.append(self.paused.pop(plan.resume))
            self.move(self.running[-1][0], TrialState.RUNNING, "resumed")
            self.resumes += 1
        elif all(left is None or left > 0 for left in (budget.trials, budget.epochs)):
            trial = optuna.Trial(self.study, self.storage.create_new_trial(self.study._study_id))
            trial.set_user_attr(attrs.EPOCHS, self.length)
            for key, value in self.options.get("attributes", {}).items():
                trial.set_user_attr(key, value)
            if trial.number in self.options.get("protected", ()):
                trial.set_user_attr(attrs.NO_PRUNE, True)
            self.running.append((trial, 0))
            self.started += 1

    def step(self):
        trial, epoch = self.running.pop(0)
        curve_of = self.options.get("curve_of", crossing)
        curve = curve_of(trial.suggest_float("x", 0, 1), trial.suggest_float("y", 0, 1))
        sizes = [self.options["size_of"](**trial.params)] if "size_of" in self.options else []
        for size in sizes:
            set_objective(trial, 1, size)
        trial.report(self.sign * curve[epoch], epoch + 1)
        self.spent += 1
        self.log.append((trial.number, epoch + 1))
        if epoch + 1 == self.length:
            if excess_of := self.options.get("excess_of"):
                trial.set_constraint("latency", excess_of(**trial.params))
            self.study.tell(trial, [self.sign * min(curve[: self.length]), *sizes])
            return
        frozen = self.storage.get_trial(trial._trial_id)
        ruling = self.scheduler.on_result(self.study, frozen, self.budget())
        assert self.scheduler.on_result(self.study, frozen, self.budget()) == ruling
        self.prune(ruling.prune)
        if ruling.decision is Decision.CONTINUE:
            self.running.append((trial, epoch + 1))
        elif ruling.decision is Decision.PRUNE:
            assert ruling.reason
            self.study.tell(trial, state=TrialState.PRUNED)
        else:
            self.move(trial, TrialState.WAITING, attrs.Outcome.PAUSED)
            self.paused[trial.number] = trial, epoch + 1
            self.most_paused = max(self.most_paused, len(self.paused))

    def run(self, until=lambda runner: False):
        while not until(self):
            for _ in range(self.workers - len(self.running)):
                self.claim()
            if not self.running:
                break
            self.step()
        return self

    def count(self, state):
        return len(self.study.get_trials(deepcopy=False, states=[state]))


def anywhere(number):
    return True


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("trials", [1, 2, 5, 25])
def test_a_budget_of_trials_ends_with_that_many_and_the_best_complete(trials, workers):
    runner = Runner(trials=trials, workers=workers).run()
    assert runner.count(TrialState.COMPLETE) + runner.count(TrialState.PRUNED) == trials
    assert not runner.paused
    seen = min(min(trial.intermediate_values.values()) for trial in runner.study.trials)
    assert runner.study.best_value == seen


@pytest.mark.parametrize("seed", range(4))
def test_a_constraint_that_the_best_curves_break_at_their_end_is_met(seed):
    def curve_of(x, y):
        return [0.1 * y + 0.5 * (1 - x) + 1 / epoch for epoch in range(1, EPOCHS + 1)]

    options = {"curve_of": curve_of, "excess_of": lambda x, y: x - 0.3}
    runner = Runner(epochs=15 * EPOCHS, sampler=CurveSampler(seed), **options).run()
    assert runner.study.best_params["x"] <= 0.3


@pytest.mark.parametrize("epochs", [1, EPOCHS // 2, 2 * EPOCHS, 10 * EPOCHS])
@pytest.mark.parametrize("workers", [1, 3])
def test_any_budget_of_epochs_gives_a_result_and_is_overrun_by_little(epochs, workers):
    runner = Runner(epochs=epochs, workers=workers).run()
    assert runner.count(TrialState.COMPLETE) and not runner.paused
    assert runner.spent < epochs + workers * EPOCHS


def test_it_pauses_and_resumes_and_has_a_result_early():
    runner = Runner(epochs=100 * EPOCHS).run(lambda runner: runner.count(TrialState.COMPLETE))
    assert runner.spent < 4 * EPOCHS
    runner.run(lambda runner: runner.started == 60)
    assert 0 < runner.resumes < runner.started / 2
    assert runner.study.best_params["x"] == pytest.approx(0.3, abs=0.1)


@pytest.mark.parametrize("trials", [12, 30])
def test_under_a_count_of_trials_hopeful_ones_wait_and_go_on_once_all_have_started(trials):
    def late_resumes(seed):
        runner = Runner(trials=trials, sampler=CurveSampler(seed))
        before = runner.run(lambda runner: runner.started == trials).resumes
        return runner.run().resumes - before

    assert sum(map(late_resumes, range(4))) >= 4


def test_no_epochs_wait_for_trials_that_the_time_limit_will_not_allow():
    def epochs_of_ten(seconds):
        runner = Runner(trials=1000, attributes={attrs.EPOCH_SECONDS: 1.0})
        runner.budget = lambda: BudgetLeft(trials=1000 - runner.started, seconds=seconds)
        return runner.run(lambda runner: runner.started == 10).spent

    assert epochs_of_ten(50.0 * EPOCHS) > 1.5 * epochs_of_ten(1e9)


def test_both_directions_and_any_memory_give_the_same_study(tmp_path):
    whole = Runner(epochs=5 * EPOCHS).run()
    assert whole.resumes
    assert Runner(epochs=5 * EPOCHS, forgetful=True).run().log == whole.log
    assert Runner(epochs=5 * EPOCHS, sign=-1).run().log[:5] == whole.log[:5]
    stored = Runner(epochs=5 * EPOCHS, storage=Storage(f"sqlite:///{tmp_path / 'studies.db'}"))
    assert stored.run().log == whole.log


@pytest.mark.parametrize("bound", [0, 1, 4])
def test_no_more_trials_are_paused_than_the_bound(bound):
    runner = Runner(epochs=8 * EPOCHS, workers=2, max_paused=bound).run()
    assert runner.most_paused == bound
    assert runner.count(TrialState.COMPLETE)


def test_a_lowered_bound_prunes_the_surplus():
    runner = Runner(epochs=100 * EPOCHS).run(lambda runner: len(runner.paused) == 8)
    plan = PauseScheduler(3).next_work(runner.study, runner.budget(), lambda number: False)
    assert (plan.resume, len(plan.prune)) == (None, 5)


def test_a_protected_trial_runs_to_its_end_at_once():
    runner = Runner(epochs=8 * EPOCHS, protected=(0, 7)).run()
    for number in (0, 7):
        start = runner.log.index((number, 1))
        assert runner.log[start + EPOCHS - 1] == (number, EPOCHS)


def test_a_worker_that_reaches_no_checkpoint_still_ends_the_study_with_a_result():
    runner = Runner(trials=12, reachable=lambda number: False).run()
    assert (runner.resumes, runner.paused) == (0, {})
    assert runner.count(TrialState.COMPLETE)


def test_a_hopeful_trial_is_left_to_a_busy_worker_that_may_reach_it():
    runner = Runner(epochs=100 * EPOCHS).run(lambda runner: len(runner.paused) == 4)
    runner.claim()
    runner.running[0][0].suggest_float("x", 0, 1)
    ending = BudgetLeft(trials=0, workers=2)
    assert runner.scheduler.next_work(runner.study, ending, lambda number: False) == Plan()


@pytest.mark.parametrize("spent", [BudgetLeft(epochs=0), BudgetLeft(seconds=-1.0)])
def test_nothing_is_resumed_once_the_budget_is_spent(spent):
    runner = Runner(epochs=100 * EPOCHS).run(lambda runner: len(runner.paused) == 4)
    plan = runner.scheduler.next_work(runner.study, spent, anywhere)
    assert plan.resume is None and plan.prune.keys() == runner.paused.keys()


def test_a_slow_set_up_means_fewer_starts_and_resumes():
    def set_ups(seconds):
        costs = {attrs.EPOCH_SECONDS: 1.0, attrs.START_SECONDS: seconds}
        runner = Runner(attributes=costs, seconds=1e6).run(
            lambda runner: runner.spent >= 12 * EPOCHS
        )
        return runner.started + runner.resumes

    assert set_ups(20.0) < 0.7 * set_ups(0.0)


@pytest.mark.parametrize("trials", [None, 12], ids=["epochs are counted", "trials are counted"])
def test_a_short_schedule_buys_each_trial_more_epochs_unless_trials_are_counted(trials):
    def log(is_scheduled):
        attributes = {attrs.LR_SCHEDULED: is_scheduled}
        runner = Runner(trials=trials, attributes=attributes, length=10)
        return runner.run(lambda runner: runner.started == 40).log

    assert log(True) == log(False) if trials else len(log(True)) > 1.1 * len(log(False))


def test_trials_get_more_epochs_where_the_best_ones_start_slowly():
    def starts(slowness):
        def curve_of(x, y):
            return [x + 3 * slowness(x) / epoch for epoch in range(1, EPOCHS + 1)]

        samplers = map(optuna.samplers.RandomSampler, range(3))
        runners = [Runner(curve_of=curve_of, sampler=sampler) for sampler in samplers]
        return sum(r.run(lambda runner: runner.spent >= 12 * EPOCHS).started for r in runners)

    assert starts(lambda x: 1 - x) < 0.8 * starts(lambda x: x)


def test_with_little_time_left_the_first_trial_is_not_paused_only_to_be_resumed():
    runner = Runner(attributes={attrs.EPOCH_SECONDS: 1.0}, seconds=2 * EPOCHS)
    runner.run(lambda runner: runner.spent == EPOCHS)
    assert (runner.started, runner.resumes) == (1, 0)


def test_a_stalled_trial_is_pruned_and_not_paused():
    runner = Runner(epochs=100 * EPOCHS).run(lambda runner: runner.started == 50)
    runner.run(lambda runner: not runner.running)
    best = runner.study.best_value
    runner.options["curve_of"] = lambda x, y: [best + 1e-6] * EPOCHS
    runner.options["reachable"] = lambda number: False
    number = runner.started
    runner.run(lambda runner: runner.started > number + 1)
    assert runner.study.trials[number].state == TrialState.PRUNED
    assert runner.study.trials[number].last_step <= EPOCHS / 4


def test_it_copes_with_divergence_and_any_sampler():
    def unstable(x, y):
        return [
            math.nan if x > 0.8 or (x > 0.6 and epoch > 1) else value
            for epoch, value in enumerate(crossing(x, y))
        ]

    sampler = optuna.samplers.RandomSampler(seed=1)
    runner = Runner(trials=25, curve_of=unstable, sampler=sampler).run()
    assert runner.study.best_params["x"] < 0.6 and not runner.paused


def test_with_two_objectives_it_pauses_and_still_completes_the_front():
    sampler = optuna.samplers.RandomSampler(seed=0)
    options = {"curve_of": lambda x, y: [y - x / 3 + 1 / e for e in range(1, EPOCHS + 1)]}
    runner = Runner(trials=40, sampler=sampler, size_of=lambda x, y: x, **options).run()
    results = {
        t.number: (t.params["y"] - t.params["x"] / 3, t.params["x"]) for t in runner.study.trials
    }
    front = {
        number
        for number, own in results.items()
        if not any(value < own[0] and size < own[1] for value, size in results.values())
    }
    assert {trial.number for trial in runner.study.best_trials} == front
    assert runner.most_paused and runner.spent < 40 * EPOCHS / 1.7
