"""The one function that runs a trial: in a worker or a rank, for ``replay`` and ``confirm`` too."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import optuna

from ...storage.trial_folders import Superseded
from ...trials.checkpoint.rng import kept_across_imports
from ...trials.context import Interrupted, TrialContext, running
from ...trials.objectives import check_known_objectives
from ...trials.result import RunResult, checked_values, result_after, result_with
from ...trials.seeding import seed_trial
from ..gpus import release_gpu_memory


def run_trial(
    objective: Callable[[optuna.Trial], Any], trial: optuna.Trial, context: TrialContext
) -> tuple[RunResult, BaseException | None]:
    """Returns how the trial has ended, and what the objective raised.

    Raises ``Interrupted`` if only this attempt has ended.
    """
    release_gpu_memory()
    context.objective = objective
    if context.info and context.info.seed is not None:
        seed_trial(context.info.seed)
    try:
        with running(context), kept_across_imports():
            returned = context.ranks.run(partial(objective, trial), trial, context.info)
        if context.ranks.rank > 0:  # Only rank 0's value counts.
            return result_after(context.result, None), None
        values = checked_values(returned, len(trial.study.directions))
        check_known_objectives(trial, values)
        context.note_value(trial, values)
        return result_with(values, context.result), None
    except (Interrupted, Superseded):
        raise Interrupted from None
    except BaseException as error:
        return result_after(context.result, error), error
    finally:
        context.take_present = None  # It holds the weights, whose memory the next trial needs.
