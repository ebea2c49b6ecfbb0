import math
from contextlib import nullcontext

import optuna
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trialyard.trials.early_stopping import EarlyStopping, monitored_direction
from trialyard.trials.result import Refusal


def follow(curve, **options):
    stopping = EarlyStopping(**options)
    for epoch, value in enumerate(curve, 1):
        stopping.update(value, epoch)
    return stopping


def test_patience_is_judged_on_the_average_and_best_is_unsmoothed():
    stopping = follow([1.0, 0.5, 2.0, 0.4], smoothing=0.5, patience=2)
    assert (stopping.ema, stopping.best_ema) == (pytest.approx(0.8875), 0.75)
    assert (stopping.best, stopping.best_epoch) == (0.4, 4)
    assert stopping.plateaued


def test_small_gains_add_up_against_min_delta():
    assert follow([10, 9, 8], smoothing=0, min_delta=2).epochs_no_improve == 2
    assert follow([10, 9, 8, 7], smoothing=0, min_delta=2).epochs_no_improve == 0


@settings(derandomize=True, database=None)
@given(st.floats(-1e6, 1e6), st.floats(0, 0.99))
def test_a_constant_curve_never_improves(value, smoothing):
    assert follow([value] * 6, smoothing=smoothing).epochs_no_improve == 5


@settings(derandomize=True, database=None)
@given(st.lists(st.floats(-100, 100), min_size=1, max_size=20))
def test_the_directions_mirror_each_other(curve):
    low, high = follow(curve), follow([-v for v in curve], direction="maximize")
    assert low.best == -high.best == min(curve)
    assert (low.best_epoch, low.epochs_no_improve) == (high.best_epoch, high.epochs_no_improve)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_is_never_the_best(value):
    stopping = follow([1.0, value])
    assert (stopping.diverged, stopping.best, stopping.ema) == (True, 1.0, 1.0)


@pytest.mark.parametrize(
    ("monitor", "refused"),
    [
        *[(name, "minimize") for name in ("val_f1", "val/f1_macro", "val_r2_score", "mIoU")],
        *[(name, "maximize") for name in ("val_rmse", "eval_error", "dice_loss")],
        *[
            (name, None)
            for name in ("neg_rmse", "one_minus_dice", "heatmap", "val_loss_dice", "acc_mae")
        ],
    ],
)
def test_a_known_metric_is_never_tuned_the_wrong_way_unasked(monitor, refused):
    for direction in ("minimize", "maximize"):
        trial = optuna.create_study(direction=direction).ask()
        with pytest.raises(Refusal) if direction == refused else nullcontext():
            assert monitored_direction(trial, None, monitor) == direction
