"""Whole trials, driven by push alone."""

import optuna
import pytest
from training import Recorder, attempt, rows

from trialyard.storage.trial_folders import begin_attempt
from trialyard.trials.context import Decision
from trialyard.trials.result import RunResult
from trialyard.trials.run_factory import open_tracker

QUIET = {"progress": False, "tensorboard": False, "csv": True}


class Framework:
    """Writes a file of its own into the store, as Lightning does."""

    has_weights = True

    def __init__(self):
        self.updates = 0

    def save(self, checkpoint):
        checkpoint.folder.mkdir(exist_ok=True)
        (checkpoint.folder / "updates.txt").write_text(str(self.updates))
        if checkpoint.is_best:
            checkpoint.write_weights({"model": {"updates": self.updates}})

    def load(self, checkpoint):
        self.updates = int((checkpoint.folder / "updates.txt").read_text())


def drive(trial, curve, **options):
    """Three steps an epoch. Returns the last decision, the ending, and the framework."""
    framework = Framework()
    defaults = {"smoothing": 0, "monitor": None, "resume_steps": True, **QUIET}
    tracker = open_tracker(trial, epochs=len(curve), content=framework, **defaults | options)
    decision = tracker.start()
    while decision is Decision.CONTINUE:
        epoch = tracker.begin_epoch()
        if tracker.resumed_step:
            tracker.resume_epoch()
        while decision is Decision.CONTINUE and tracker.epoch.step < 3:
            tracker.begin_step(8)
            framework.updates += 1
            tracker.log({"loss": framework.updates})
            decision = tracker.end_step(can_save=True)
        if decision is Decision.CONTINUE:
            decision = tracker.end_epoch(curve[epoch - 1])
    raised = {Decision.INTERRUPT: KeyboardInterrupt(), Decision.PRUNE: optuna.TrialPruned()}
    return decision, tracker.close(raised.get(decision)), framework


@pytest.fixture
def study():
    return optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=8))


@pytest.mark.parametrize(
    ("curve", "decision", "outcome", "epochs"),
    [
        ([3, 2, 1], Decision.STOP, "finished", 3),
        ([3, 9, 1], Decision.PRUNE, "pruned", 2),
        ([3, 2, 4, 5, 1], Decision.STOP, "plateau", 4),
        ([3, float("nan"), 1], Decision.STOP, "diverged", 2),
        ([float("nan"), 1], Decision.PRUNE, "diverged", 1),
    ],
)
def test_each_way_to_end_is_a_verdict_and_never_an_exception(
    study, curve, decision, outcome, epochs
):
    decided, result, _ = drive(study.ask(), curve, patience=2)
    assert (decided, result.outcome) == (decision, outcome)
    assert list(study.trials[0].intermediate_values) == [*range(1, epochs + 1)]


@pytest.mark.parametrize("check", range(1, 17))
def test_a_trial_that_leaves_anywhere_resumes_there_and_ends_on_its_plateau(study, tmp_path, check):
    curve, heard = [3, 2, 4, 5, 1], Recorder()
    with attempt(tmp_path, stop_at_check=check) as host:
        assert drive(study.ask(), curve, patience=2, observers=[heard])[:2] == (
            Decision.INTERRUPT,
            None,
        )
    assert host.result is None
    with attempt(tmp_path) as host:
        decision, ending, framework = drive(study.ask(), curve, patience=2, observers=[heard])
    assert (decision, ending, host.result) == (Decision.STOP, RunResult("plateau"), ending)
    assert [progress.global_step for progress in heard.of("step")] == [*range(1, 13)]
    assert framework.updates == 12
    assert [row["loss"] for row in rows(host.folder / "epochs.csv")] == [
        "2.0",
        "5.0",
        "8.0",
        "11.0",
    ]
    assert study.trials[1].intermediate_values == {1: 3, 2: 2, 3: 4, 4: 5}


def test_damage_to_a_frameworks_file_falls_back_to_the_checkpoint_before(study, tmp_path):
    with attempt(tmp_path, stop_at_check=9) as host:
        drive(study.ask(), [3, 2, 1])
    (host.attempt_folder / "resume-2.files/updates.txt").write_text("7")
    with attempt(tmp_path) as host:
        assert drive(study.ask(), [3, 2, 1])[2].updates == 9
    assert [path.read_text() for path in host.folder.glob("set-aside-*/*/updates.txt")] == ["7"]


def test_an_attempt_that_was_taken_over_is_told_to_leave(study, tmp_path):
    class TakeOver(Recorder):
        def __init__(self):
            self.on_epoch = lambda _: begin_attempt(host.folder)

    with attempt(tmp_path) as host:
        assert drive(study.ask(), [3, 2], observers=[TakeOver()])[0] is Decision.INTERRUPT
    assert not host.attempt_folder.exists()
