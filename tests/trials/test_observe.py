import math
from itertools import count, islice
from pathlib import Path

import optuna
import pytest
import torch
from optuna.trial import FixedTrial, TrialState
from training import Recorder, attempt, batches, epoch_of, play, rows

import trialyard
from trialyard import observe
from trialyard.observers import ProgressView
from trialyard.trials.context import Interrupted

NAN = math.nan


class Spy(optuna.pruners.BasePruner):
    def __init__(self, prune_at=None):
        self.prune_at = prune_at
        self.asked = []

    def prune(self, study, trial):
        self.asked.append((trial.last_step, trial.user_attrs["yard:epochs_no_improve"]))
        return trial.last_step == self.prune_at


def one_trial(objective, *, catch=(), **options):
    study = optuna.create_study(**{"pruner": Spy()} | options)
    study.optimize(objective, n_trials=1, catch=catch)
    return study.trials[0]


def weights_of(trial):
    return Path("runs", trial.user_attrs["yard:checkpoint"])


def lone(**options):
    return observe(None, **{"epochs": 2, "direction": "minimize"} | options)


def test_a_torch_distributed_trial_is_refused():
    # Like optuna-integration's class of that name, it has parameters and reports, but no study.
    trial = type("TorchDistributedTrial", (FixedTrial,), {})({})
    model = torch.nn.Linear(2, 1)
    data = {"train": [], "val": [], "loss": torch.nn.functional.mse_loss}
    with pytest.raises(TypeError, match="--nproc-per-trial"):
        observe(trial, epochs=2, direction="minimize")
    with pytest.raises(TypeError, match="--nproc-per-trial"):
        trialyard.fit(trial, model, torch.optim.SGD(model.parameters()), epochs=2, **data)


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_a_plateau_is_complete_with_its_best_value_and_weights(direction, sign):
    curve, pruner = [sign * v for v in (5, 3, 4, 4, 1, 1)], Spy()
    trial = one_trial(
        lambda t: play(t, curve, patience=2, smoothing=0).best, direction=direction, pruner=pruner
    )
    assert (trial.state, trial.value) == (TrialState.COMPLETE, sign * 3)
    assert trial.intermediate_values == dict(enumerate(curve[:4], 1))
    assert pruner.asked == [(1, 0), (2, 0), (3, 1)]
    assert epoch_of(weights_of(trial)) == 2
    assert trial.user_attrs.items() >= {
        ("yard:outcome", "plateau"),
        ("yard:direction", direction),
        ("yard:best_epoch", 2),
        ("yard:epoch", 4),
        ("yard:epochs_no_improve", 2),
    }
    assert [path.name for path in weights_of(trial).parent.iterdir()] == ["best.pt"]


@pytest.mark.parametrize(
    ("curve", "prune_at", "state", "outcome", "epochs"),
    [
        ([3, 2, 1], None, TrialState.COMPLETE, "finished", 3),
        ([3, 2, 1], 2, TrialState.PRUNED, "pruned", 2),
        ([3, 2, 1], 3, TrialState.COMPLETE, "finished", 3),
        ([3, NAN, 1], None, TrialState.COMPLETE, "diverged", 2),
        ([3, -math.inf, 1], None, TrialState.COMPLETE, "diverged", 2),
        ([NAN, 2, 1], None, TrialState.PRUNED, "diverged", 1),
        ([None, 2, None], None, TrialState.COMPLETE, "finished", 3),
    ],
)
def test_outcomes(curve, prune_at, state, outcome, epochs):
    trial = one_trial(lambda t: play(t, curve).best, pruner=Spy(prune_at))
    attrs = trial.user_attrs
    assert (trial.state, attrs["yard:outcome"], attrs["yard:epoch"]) == (state, outcome, epochs)
    assert all(value is not None and value == value for value in attrs.values())
    assert len(rows(Path("runs", attrs["yard:dir"], "epochs.csv"))) == epochs
    if state == TrialState.COMPLETE:
        assert trial.value == min(v for v in curve[:epochs] if v and math.isfinite(v))


@pytest.mark.parametrize(
    ("error", "outcome"),
    [(ValueError("no"), "error"), (MemoryError(), "oom"), (optuna.TrialPruned(), "pruned")],
)
def test_the_objectives_own_exception_passes_and_is_named(error, outcome):
    def objective(trial):
        with observe(trial, epochs=3) as run:
            for _ in run.epochs():
                run.report(1.0)
                raise error

    trial = one_trial(objective, catch=(type(error),))
    assert trial.user_attrs["yard:outcome"] == outcome
    assert trial.intermediate_values == ({1: 1.0} if outcome == "pruned" else {})


@pytest.mark.parametrize("before_report", [False, True])
def test_break_finishes_the_pending_epoch(before_report):
    def objective(trial):
        model = torch.nn.Linear(1, 1, bias=False)
        with observe(trial, epochs=9, checkpoint={"model": model}) as run:
            for epoch in run.epochs():
                if before_report and epoch == 3:
                    break
                torch.nn.init.constant_(model.weight, epoch)
                run.report(1 / epoch)
                if not before_report and epoch == 2:
                    return run.best
        return run.best

    trial = one_trial(objective)
    assert (trial.value, trial.intermediate_values) == (0.5, {1: 1.0, 2: 0.5})
    assert (trial.user_attrs["yard:epoch"], epoch_of(weights_of(trial))) == (2, 2)


def test_only_the_first_fold_feeds_the_study():
    runs = []

    def objective(trial):
        runs.extend(play(trial, curve) for curve in ([3, 2, 4], [1, 5, 6], [9, 8, 7]))
        return sum(run.best for run in runs)

    trial = one_trial(objective)
    assert (trial.value, trial.intermediate_values) == (10, {1: 3, 2: 2, 3: 4})
    assert trial.user_attrs["yard:best"] == 2
    assert [epoch_of(run.checkpoint) for run in runs] == [2, 1, 3]
    assert [run.dir for run in runs[1:]] == [runs[0].dir / "call-2", runs[0].dir / "call-3"]


def test_a_call_that_failed_before_any_report_hands_over_to_the_next():
    def objective(trial):
        with pytest.raises(MemoryError), observe(trial, epochs=2) as run:
            for _ in run.epochs():
                raise MemoryError
        return play(trial, [2, 1]).best

    trial = one_trial(objective)
    assert trial.intermediate_values == {1: 2, 2: 1}
    assert trial.user_attrs["yard:outcome"] == "finished"


def test_reruns_and_replays_never_touch_another_trials_folder():
    first = one_trial(lambda t: play(t, [1, 3, 2]).best, direction="maximize", study_name="../s")
    again = one_trial(lambda t: play(t, [3, 1, 2]).best, direction="maximize", study_name="../s")
    attrs = dict(first.user_attrs)
    replays = [play(first, [1, 2, 7]), play(first, [8, 2, 1])]
    assert [run.best for run in replays] == [7, 8]
    assert (epoch_of(weights_of(first)), epoch_of(weights_of(again))) == (2, 1)
    assert first.user_attrs == attrs
    assert len(list(Path("runs").glob("*/*/epochs.csv"))) == 4


def test_several_objectives_run_unpruned():
    trial = one_trial(
        lambda t: (play(t, [1, 2], direction="maximize").best, 0.0),
        directions=["maximize", "minimize"],
        pruner=Spy(1),
    )
    assert (trial.values, trial.user_attrs["yard:outcome"]) == ([2, 0], "finished")


def test_the_direction_is_never_guessed():
    mixed = optuna.create_study(directions=["maximize", "minimize"]).ask()
    for trial in (None, FixedTrial({}), mixed):
        with pytest.raises(ValueError, match="direction='minimize' or"):
            observe(trial, epochs=1)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"epochs": 0}, "epochs"),
        ({"epochs": 2.5}, "epochs"),
        ({"patience": 0}, "patience"),
        ({"smoothing": 1}, "smoothing"),
        ({"min_delta": -1}, "min_delta"),
        ({"direction": "max"}, "direction"),
        ({"checkpoint_every": 0}, "checkpoint_every"),
        ({"checkpoint": {"model": {}}}, "not its state_dict"),
        ({"checkpoint": torch.nn.ReLU()}, "takes a dict"),
        ({"observers": [ProgressView]}, r"ProgressView\(\)"),
        ({"observers": [print]}, "no hook"),
        ({"observers": [Recorder(every_n_steps=0)]}, "every_n_steps"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(options, named):
    with pytest.raises((ValueError, TypeError), match=named):
        lone(**options)
    assert not Path("runs").exists()


def test_misuse_is_explained():
    with pytest.raises(RuntimeError, match="with observe"):
        next(lone().epochs())
    with lone() as run:
        with pytest.raises(RuntimeError, match="inside `for epoch"):
            run.report(1)
        for _ in run.epochs():
            with pytest.raises(TypeError, match=r"shape \(3,\)"):
                run.log(loss=torch.ones(3))
    with pytest.raises(RuntimeError, match=r"call run\.report"):
        _ = run.best
    with pytest.raises(RuntimeError, match="twice in epoch 1"), lone() as run:
        for _ in run.epochs():
            run.report(1)
            run.report(2)


def test_a_step_log_is_averaged_by_sample_and_an_epoch_log_is_not():
    heard = Recorder()
    with lone(epochs=1, observers=[heard]) as run:
        for _ in run.epochs():
            for x, _ in run.steps(batches(40, 16)):
                loss = torch.tensor(float(len(x)), requires_grad=True) * 1
                run.log(loss=loss)
                loss /= 4
            run.log(f1=0.1)
            run.log(f1=0.5)
            run.report(torch.tensor([2.0]))
    assert heard.of("epoch")[0].metrics == {"loss": 14.4, "f1": 0.5, "val_loss": 2.0}
    steps = [(p.step, p.steps, p.samples, p.metrics["loss"]) for p in heard.of("step")]
    assert steps == [(1, 3, 16, 16), (2, 3, 32, 16), (3, 3, 40, 8)]


def test_steps_never_read_a_value_from_the_device():
    # Reading a tensor on the meta device raises, where a GPU's would wait.
    view = Recorder()
    with pytest.raises(KeyboardInterrupt), lone(observers=[view]) as run:
        for _ in run.epochs():
            for _ in run.steps(range(1200)):
                run.log(loss=torch.ones((), device="meta"))
            raise KeyboardInterrupt
    assert len(view.of("step")) == 1200
    assert view.of("end")[0].outcome is None


def test_steps_can_be_cut_short_or_run_across_epochs():
    heard = Recorder()
    with lone(observers=[heard]) as run:
        for _ in run.epochs():
            for index in run.steps(count()):
                if index == 2:
                    break
    with lone(observers=[heard]) as run:
        stream = run.steps(count())
        taken = [list(islice(stream, 3)) for _ in run.epochs()]
    assert taken == [[0, 1, 2], [3, 4, 5]]
    assert [(p.epoch, p.step) for p in heard.of("step")] == 2 * [
        (epoch, step) for epoch in (1, 2) for step in (1, 2, 3)
    ]


def test_hooks_come_in_order_and_at_each_observers_interval():
    each, third, rare = Recorder(), Recorder(every_n_steps=3), Recorder(every_n_secs=1e6)
    with lone(observers=[each, third, rare]) as run:
        for _ in run.epochs():
            list(run.steps(range(4)))
    epoch = ["epoch_start", *["step_start", "step"] * 4, "epoch"]
    assert [hook for hook, _ in each.heard] == ["start", *epoch, *epoch, "end"]
    assert [p.global_step for p in third.of("step")] == [3, 6]
    assert [(p.epoch, p.step) for p in third.of("step_start")] == [(1, 3), (2, 2)]
    assert not rare.of("step")


def test_a_broken_observer_is_switched_off(caplog):
    class Broken(trialyard.Observer):
        calls = 0

        def on_epoch(self, progress):
            self.calls += 1
            raise OSError("no chart")

    class Unsaveable(trialyard.Observer):
        def state_dict(self):
            return {"lock": object()}

        def load_state_dict(self, state):
            pass

    broken = Broken()
    run = play(None, [3, 2, 1], direction="minimize", observers=[broken, Unsaveable()])
    assert (run.best, broken.calls) == (1, 1)
    assert "Broken.on_epoch failed" in caplog.text
    assert "Unsaveable.state_dict failed" in caplog.text


def test_defaults_can_be_switched_off(capsys):
    off = {"progress": False, "tensorboard": False, "csv": False}
    run = play(None, [1], direction="minimize", **off)
    assert [path.name for path in run.dir.iterdir()] == ["attempt-1"]
    assert capsys.readouterr().err == ""


def test_the_runner_hears_progress_and_the_epochs_of_all_calls(tmp_path, capsys):
    trial = optuna.create_study(pruner=Spy()).ask()
    with attempt(tmp_path, switched_off=frozenset({"tensorboard"})) as context:
        play(trial, [3, 2], patience=5, observers=[ProgressView(metrics="epoch")])
        play(trial, [1, 1])
    assert context.counted == [0, 1, 2, 2, 3, 4]
    last = next(each for each in context.published if each.curve == (3, 2))
    assert (last.epoch, last.patience, last.metrics) == (2, 5, {"val_loss": 2})
    assert trial.user_attrs["yard:checkpoint"] == "study/trial-0000/attempt-1/call-2/best.pt"
    assert epoch_of(context.attempt_folder / "call-2" / "best.pt") == 1
    assert len(rows(context.folder / "call-2" / "epochs.csv")) == 2
    assert not list(context.folder.rglob("*tfevents*"))
    assert "Epoch" not in capsys.readouterr().err


def test_each_trial_of_a_study_within_the_objective_gets_its_reports(tmp_path):
    inner, off = optuna.create_study(), {"checkpoint": False, "tensorboard": False, "csv": False}
    with attempt(tmp_path):
        for _ in range(20):  # Each trial object is freed, and a later one gets its address.
            play(inner.ask(), [2, 1], **off)
    assert [trial.intermediate_values for trial in inner.trials] == [{1: 2, 2: 1}] * 20
    assert [trial.user_attrs["yard:epochs"] for trial in inner.trials] == [2] * 20


def test_an_interrupted_trial_has_no_outcome(tmp_path):
    trial = optuna.create_study(pruner=Spy()).ask()
    with attempt(tmp_path, stop_at_check=2), pytest.raises(Interrupted):
        play(trial, [3, 2, 1])
    assert trial.user_attrs["yard:epoch"] == 1
    assert "yard:outcome" not in trial.user_attrs
