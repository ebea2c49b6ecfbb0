"""A model's one weight is its epoch. The reported value is best in epoch 2, and F1 in epoch 3."""

from collections import defaultdict
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import optuna
import pytest
import torch
from training import attempt

from trialyard import observe
from trialyard.hpo.worker.run_trial import run_trial
from trialyard.trials.context import Interrupted

REPORTED = [None, 0.51, 0.83, 0.77, 0.71, 0.69, 0.67]
F1 = [None, 0.31, 0.43, 0.47, 0.41, 0.39, 0.37]


def train(model, run, epoch):
    model.weight.data.fill_(epoch)
    run.report(REPORTED[epoch])
    return F1[epoch]


def score(model):
    return model.weight.item() / 7.3


def by_max(model, run):
    top = 0.0
    for epoch in run.epochs():
        top = max(top, train(model, run, epoch))
    return top


def by_condition(model, run):
    kept = SimpleNamespace(f1=0.0)
    for epoch in run.epochs():
        if (f1 := train(model, run, epoch)) > kept.f1:
            kept.f1 = f1
    return 100 * kept.f1


def by_history(model, run):
    history = defaultdict(list)
    for epoch in run.epochs():
        history["f1"].append(train(model, run, epoch))
    result = float(np.max(history["f1"]))
    return result  # noqa: RET504


def by_rows(model, run):
    rows, key = [], "f1"
    for epoch in run.epochs():
        rows += [{"f1": train(model, run, epoch)}]
    return max(row[key] for row in rows) - 0.0123


def every_fourth_epoch(model, run):
    for epoch in run.epochs():
        f1 = train(model, run, epoch)
        if epoch % 4 == 0:
            latest = f1
    return latest


def equal_at_the_best_epoch(model, run):
    best = 0.0
    for epoch in run.epochs():
        test = 0 * train(model, run, epoch) + (0.123 if epoch < 3 else 0.234)
        if REPORTED[epoch] > best:
            best, best_test = REPORTED[epoch], test
    return 1 - best_test


def with_a_penalty(model, run):
    best = 0.0
    for epoch in run.epochs():
        train(model, run, epoch)
        best = max(best, REPORTED[epoch])
    return best - 0.001 * epoch


def by_sorting(model, run):
    history = []
    for epoch in run.epochs():
        train(model, run, epoch)
        history.append(REPORTED[epoch])
        top = sorted(history)[-1]
    return top - 0.01 * score(model)


def the_last(model, run):
    for epoch in run.epochs():
        with torch.no_grad():
            f1 = train(model, run, epoch)
    return f1


def weight_after(loop, folder, stop_at_check=None, **options):
    def objective(trial):
        model = torch.nn.Linear(1, 1)
        with observe(trial, epochs=6, checkpoint={"model": model}, **options) as run:
            return loop(model, run)

    trial = optuna.create_study(direction="maximize").ask()
    with attempt(folder, stop_at_check=stop_at_check) as context, suppress(Interrupted):
        run_trial(objective, trial, context)
    return torch.load(context.attempt_folder / "best.pt")["model"]["weight"].item()


@pytest.mark.parametrize("options", [{}, {"checkpoint_every": "1h"}])
@pytest.mark.parametrize(
    ("loop", "epoch"),
    [
        *((loop, 3) for loop in (by_max, by_condition, by_history, by_rows)),
        *((with_a_penalty, 2), (by_sorting, 2)),
        *((every_fourth_epoch, 4), (equal_at_the_best_epoch, 2), (the_last, 6)),
    ],
)
def test_the_weights_are_those_of_the_epoch_whose_score_is_returned(loop, epoch, options, tmp_path):
    assert weight_after(loop, tmp_path, **options) == epoch


@pytest.mark.parametrize("check", [3, 4, 5])
def test_they_outlast_an_interruption(check, tmp_path):
    assert weight_after(by_max, tmp_path, stop_at_check=check) == 2  # It has not ended.
    assert weight_after(by_max, tmp_path) == 3


def test_a_score_of_each_epoch_has_no_further_weights_written(tmp_path, monkeypatch):
    from trialyard.trials.checkpoint.store import Checkpoint

    written, write = [], Checkpoint.write_weights
    spy = lambda self, weights: (written.append(self.position.epoch), write(self, weights))  # noqa: E731
    monkeypatch.setattr(Checkpoint, "write_weights", spy)
    weight_after(the_last, tmp_path, checkpoint_every="1h")
    assert written == [1, 2, 6]


def test_a_later_loop_does_not_earn_the_best_that_it_has_found(tmp_path):
    def objective(trial):
        model, best = torch.nn.Linear(1, 1), 0.0
        for epochs in (4, 2):
            with observe(trial, epochs=epochs, checkpoint={"model": model}) as run:
                for epoch in run.epochs():
                    best = max(best, train(model, run, epoch))
        return best

    with attempt(tmp_path) as context:
        run_trial(objective, trial := optuna.create_study(direction="maximize").ask(), context)
    assert torch.load(tmp_path / trial.user_attrs["yard:checkpoint"])["model"]["weight"].item() == 3


def test_a_final_score_less_a_cost_of_the_loop_keeps_the_present_weights(tmp_path):
    def objective(trial):
        model, cost = torch.nn.Linear(1, 1), 0.0
        with observe(trial, epochs=6, checkpoint={"model": model}) as run:
            for epoch in run.epochs():
                train(model, run, epoch)
                cost += 0.001
        model.weight.data.fill_(7)
        return score(model) - cost - 0.001 * epoch

    with attempt(tmp_path) as context:
        run_trial(objective, optuna.create_study(direction="maximize").ask(), context)
    assert torch.load(context.attempt_folder / "best.pt")["model"]["weight"].item() == 7
