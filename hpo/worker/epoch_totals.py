"""The epochs of a trial that trains more than once, as in k-fold."""

from __future__ import annotations

from collections.abc import Sequence

from ...storage import attrs
from ...trials.state import RunState


def epoch_totals(runs: Sequence[RunState]) -> dict[str, int]:
    """As attributes. The others that count epochs describe the first run alone."""
    if len(trained := [run for run in runs if run.done]) < 2:
        return {}
    planned = (run.done if run.exited_early else run.epochs for run in trained)
    return {attrs.TOTAL_EPOCH: sum(run.done for run in trained), attrs.TOTAL_EPOCHS: sum(planned)}
