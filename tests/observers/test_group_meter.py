import csv
import io
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trialyard.observers import CSVBatchLogger, GroupMeter, Progress


def by_numpy(batches, since, n_groups):
    losses, correct, groups = (np.concatenate([b[i] for b in batches[since:]]) for i in range(3))
    row = {}
    for g in range(n_groups):
        means = [b[0][b[2] == g].mean() for b in batches if g in b[2]]
        shares = 0.1 * 0.9 ** np.arange(len(means))[::-1]
        shares[:1] *= 10
        updates = [(b[2] == g).sum() for b in batches[since:] if b[3] is None or b[3][g] > 0]
        row |= {
            f"avg_loss_group:{g}": losses[groups == g].mean() if g in groups else None,
            f"exp_avg_loss_group:{g}": shares @ means if means else None,
            f"avg_acc_group:{g}": correct[groups == g].mean() if g in groups else None,
            f"processed_data_count_group:{g}": (groups == g).sum(),
            f"update_data_count_group:{g}": sum(updates),
            f"update_batch_count_group:{g}": np.count_nonzero(updates),
        }
    actual = [b[0].mean() if b[4] is None else b[4] for b in batches[since:]]
    overall = {"avg_per_sample_loss": losses.mean(), "avg_acc": correct.mean()}
    return row | {"avg_actual_loss": np.mean(actual)} | overall


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.integers(1, 5), st.lists(st.integers(1, 8), min_size=1, max_size=6), st.integers(0, 9999))
def test_group_meter_agrees_with_numpy(n_groups, sizes, seed):
    random = np.random.default_rng(seed)
    batches = [
        (
            random.exponential(size=size),
            random.random(size) < 0.6,
            random.integers(0, n_groups, size),
            random.integers(0, 2, n_groups) / 2 if random.random() < 0.5 else None,
            random.random() if random.random() < 0.5 else None,
        )
        for size in sizes
    ]
    since = random.integers(len(batches))
    meter = GroupMeter(n_groups)
    for index, batch in enumerate(batches):
        if index == since:
            meter.reset()
        meter.update(*map(torch.tensor, batch[:3]), *batch[3:])
        state, meter = meter.state_dict(), GroupMeter(n_groups)
        meter.load_state_dict(state)

    expected = by_numpy(batches, since, n_groups)
    assert list(meter.value()) == list(expected)
    assert meter.value() == pytest.approx(expected)
    seen = [g for g in range(n_groups) if expected[f"processed_data_count_group:{g}"]]
    worst_accuracy = min(expected[f"avg_acc_group:{g}"] for g in seen)
    worst_loss = max(expected[f"avg_loss_group:{g}"] for g in seen)
    assert meter.worst_group_accuracy() == pytest.approx(worst_accuracy)
    assert meter.worst_group_loss() == pytest.approx(worst_loss)


def test_a_nan_stays_in_its_group_and_is_the_worst():
    meter = GroupMeter(2)
    assert meter.worst_group_loss() is None
    meter.update(torch.tensor([1.0, math.nan]), torch.ones(2), torch.tensor([0, 1]))
    assert meter.value()["avg_loss_group:0"] == meter.value()["exp_avg_loss_group:0"] == 1
    assert math.isnan(meter.worst_group_loss())


def test_an_update_never_reads_from_the_device():
    # A meta tensor has no data, so any read raises.
    meter, ones = GroupMeter(3), torch.ones(3, device="meta")
    meter.update(ones, ones > 0, ones.long(), weights=ones, actual_loss=ones.sum())
    assert meter.batches == 1


def test_it_works_in_and_out_of_inference_mode():
    meter, ones = GroupMeter(2), torch.ones(2)
    with torch.inference_mode():
        meter.reset()
        meter.update(ones, ones, ones)
    meter.update(ones, ones, ones)
    assert meter.value()["processed_data_count_group:1"] == 4


@pytest.mark.parametrize(
    ("losses", "groups", "weights", "message"),
    [
        (1.0, [0, 1], None, 'reduction="none"'),
        ([1.0, 1.0], [0, 2], None, "from 0 to 1"),
        ([1.0, 1.0], [-1, 0], None, "from 0 to 1"),
        ([1.0, 1.0], [0.5, 0], None, "whole numbers"),
        ([1.0, 1.0], [0, 1], [1, 1, 1], "each of the 2 groups"),
    ],
)
def test_a_bad_batch_is_explained_and_not_counted(losses, groups, weights, message):
    meter = GroupMeter(2)
    with pytest.raises(ValueError, match=message):
        meter.update(torch.tensor(losses), torch.ones(2), torch.tensor(groups), weights)
    assert meter.value() == GroupMeter(2).value()


class Attempt:
    """Five batches an epoch and a row every two; group 1 is never seen."""

    def __init__(self, folder, kept=None, state=None):
        model = torch.nn.Linear(2, 1, bias=False)
        torch.nn.init.constant_(model.weight, 3.0)
        self.meter = GroupMeter(2)
        self.logger = CSVBatchLogger(self.meter, model, weight_decay=0.1, every_n_steps=2)
        if state:
            self.logger.load_state_dict(torch.load(io.BytesIO(state)))
        self.logger.on_start(Progress(dir=folder, epoch=kept))

    def train(self, *epochs):
        for epoch in epochs:
            self.logger.on_epoch_start(Progress(epoch=epoch))
            for step in range(1, 6):
                self.meter.update(torch.tensor([step / epoch]), torch.ones(1), torch.zeros(1))
                if step % 2 == 0:
                    self.logger.on_step(Progress(epoch=epoch, step=step))
            self.logger.on_epoch(Progress(epoch=epoch))
        saved = io.BytesIO()
        torch.save(self.logger.state_dict(), saved)
        return saved.getvalue()

    def end(self):
        self.logger.on_end(Progress())


def test_the_csv_has_the_promised_columns_and_every_batch(tmp_path):
    attempt = Attempt(tmp_path)
    attempt.train(1)
    attempt.end()
    rows = list(csv.DictReader((tmp_path / "batches.csv").read_text().splitlines()))
    of_group = "avg_loss exp_avg_loss avg_acc processed_data_count update_data_count"
    assert list(rows[0]) == [
        *("epoch", "batch"),
        *(
            f"{name}_group:{g}"
            for g in (0, 1)
            for name in [*of_group.split(), "update_batch_count"]
        ),
        *("avg_actual_loss", "avg_per_sample_loss", "avg_acc", "model_norm_sq", "reg_loss"),
    ]
    found = [(row["batch"], row["avg_loss_group:0"], row["avg_loss_group:1"]) for row in rows]
    assert found == [("2", "1.5", ""), ("4", "3.5", ""), ("5", "5.0", "")]
    assert (float(rows[0]["model_norm_sq"]), float(rows[0]["reg_loss"])) == (18, 0.9)


def test_a_resumed_csv_is_the_undisturbed_one_whatever_the_old_attempt_does(tmp_path):
    whole = Attempt(tmp_path / "whole")
    whole.train(1, 2, 3)
    old = Attempt(tmp_path)
    state = old.train(1)
    old.train(2)
    with (tmp_path / "batches.csv").open("a") as file:
        file.write("1")  # A torn row, which might have gone on as epoch 12.
    new = Attempt(tmp_path, kept=1, state=state)
    old.train(3, 4)
    new.train(2, 3)
    for attempt in (whole, old, new):
        attempt.end()
    assert (tmp_path / "batches.csv").read_text() == (tmp_path / "whole/batches.csv").read_text()
    assert not list(tmp_path.glob("*.draft"))
