"""Early stopping's state: arithmetic only, so that the loop and the pruner agree on it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, cast

from ..storage import attrs
from .result import Refusal

Direction = Literal["minimize", "maximize"]

# The keys of its state in a checkpoint. They stay as they are, should a field be renamed.
_STATE = ("best", "best_epoch", "ema", "best_ema", "epochs_no_improve", "diverged")
# What may follow a metric's name, as in `loss/val` or `val_acc_epoch`.
_ERRORS = ("error", "err", "mse", "rmse", "mae", "mape", "nll", "perplexity", "ppl", "wer", "cer")
_SCORES = ("f1", "auc", "auroc", "dice", "iou", "miou", "r2", "bleu", "psnr", "ssim", "mcc", "map")
_SPLITS = re.compile(r"([_/.-](val|valid|validation|eval|test|epoch|macro|micro|score))+$")
_QUALIFIERS = re.compile(r"([_/.-](val|valid|validation|eval|test|epoch|top)|[_/.@-]?\d+)+$")


@dataclass
class EarlyStopping:
    """Follows a curve, one report at a time.

    ``best`` is the best value as reported; patience is judged on the smoothed curve.
    """

    direction: Direction = "minimize"
    min_delta: float = 0.0
    smoothing: float = 0.3
    patience: int | None = None

    best: float | None = field(default=None, init=False)
    best_epoch: int | None = field(default=None, init=False)
    ema: float | None = field(default=None, init=False)
    best_ema: float | None = field(default=None, init=False)
    epochs_no_improve: int = field(default=0, init=False)
    diverged: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        if self.direction not in ("minimize", "maximize"):
            raise ValueError(f"direction must be 'minimize' or 'maximize', not {self.direction!r}.")
        if not 0 <= self.min_delta < math.inf:
            raise ValueError(
                f"min_delta must be zero or more, in either direction, not {self.min_delta!r}."
            )
        if not 0 <= self.smoothing < 1:
            raise ValueError(
                f"smoothing must be at least 0 (none) and below 1, not {self.smoothing!r}."
            )
        if self.patience is not None and not self.patience >= 1:
            raise ValueError(
                f"patience must be 1 or more, or None to never stop early, not {self.patience!r}."
            )

    @property
    def plateaued(self) -> bool:
        return self.patience is not None and self.epochs_no_improve >= self.patience

    def beats(self, value: float, other: float | None, margin: float = 0.0) -> bool:
        """Whether ``value`` is better than ``other`` by more than ``margin``."""
        if other is None:
            return True
        return (other - value if self.direction == "minimize" else value - other) > margin

    def update(self, value: float, epoch: int) -> None:
        """Take a report. NaN or infinity sets ``diverged``, and leaves the bests as they were."""
        if not math.isfinite(value):
            self.diverged = True
            self.epochs_no_improve += 1
            return
        if self.beats(value, self.best):
            self.best, self.best_epoch = value, epoch
        # A constant curve must not creep by a rounding error, which would count as improving.
        if self.ema is None or self.ema == value:
            self.ema = value
        else:
            self.ema = self.smoothing * self.ema + (1 - self.smoothing) * value
        if self.beats(self.ema, self.best_ema, self.min_delta):
            self.best_ema = self.ema
            self.epochs_no_improve = 0
        else:
            self.epochs_no_improve += 1

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STATE}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in _STATE:
            setattr(self, name, state[name])


def direction_of(trial: Any, given: Direction | None, *, is_loss: bool = False) -> Direction:
    """Which way a run's reported value improves: as given, or else as its study says."""
    study = getattr(trial, "study", None)
    directions = [cast(Direction, each.name.lower()) for each in study.directions] if study else []
    if given is not None:
        return given
    if study and (objective := attrs.curve_objective(trial)) is not None:
        return directions[objective]
    if not study and (stored := getattr(trial, "user_attrs", {}).get(attrs.DIRECTION)):
        return cast(Direction, stored)  # It is a finished trial, which is trained again.
    if is_loss:
        return "minimize"
    if len(set(directions)) == 1:
        return directions[0]
    why = "The study has several objectives" if directions else "There is no study to ask"
    raise Refusal(
        f"{why}, so say which way the reported value improves: "
        "direction='minimize' or direction='maximize'."
    )


def monitored_direction(trial: Any, given: Direction | None, monitor: str | None) -> Direction:
    """The same for a named value. A loss is never maximized unasked, nor an accuracy minimized."""
    name = _QUALIFIERS.sub("", (monitor or "").lower())
    is_loss = name.endswith("loss") and "neg" not in name
    words = re.split(r"[^a-z\d]", _SPLITS.sub("", (monitor or "").lower()))
    kinds = [{*words} & {*each} for each in (("loss", *_ERRORS), ("acc", "accuracy", *_SCORES))]
    is_clear = not (all(kinds) or re.search(r"neg|minus|inv|^1-|_1-", name))
    is_loss |= is_clear and words[-1] in _ERRORS
    is_score = name.endswith(("acc", "accuracy")) or (is_clear and words[-1] in _SCORES)
    if given or not (is_loss or is_score):
        return direction_of(trial, given, is_loss="loss" in name and "neg" not in name)
    natural: Direction = "minimize" if is_loss else "maximize"
    study = getattr(trial, "study", None)
    if study and len(study.directions) == 1 and (chosen := direction_of(trial, None)) != natural:
        raise Refusal(
            f"The study {chosen}s, so the epoch with the worst {monitor} would win. Name the value "
            f"that the study tunes in monitor=, or make the study {natural}. To stop early on "
            f"{monitor} and return another value, give this call direction={natural!r}."
        )
    return natural
