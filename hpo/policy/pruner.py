"""The default pruner."""

import math

from optuna import Study
from optuna.pruners import BasePruner
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from ...storage import attrs


class CurvePruner(BasePruner):
    """Successive halving that also reads the early-stopping state."""

    def __init__(self, max_epochs: int | None = None) -> None:
        self._max_epochs = max_epochs

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        reason = self._reason(study, trial)
        if reason is not None:
            study._storage.set_trial_user_attr(trial._trial_id, attrs.REASON, reason)
        return reason is not None

    def _reason(self, study: Study, trial: FrozenTrial) -> str | None:
        epoch = trial.last_step
        if epoch is None:
            return None
        sign = -1 if study.direction == StudyDirection.MAXIMIZE else 1

        def best_of(other: FrozenTrial) -> float:
            values = (v for step, v in other.intermediate_values.items() if step <= epoch)
            return min((sign * v for v in values if math.isfinite(v)), default=math.inf)

        done = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.PRUNED))
        complete = [t for t in done if t.state == TrialState.COMPLETE]
        best = best_of(trial)
        if best < min((sign * t.values[0] for t in complete), default=math.inf):
            return None
        curve = [sign * v for _, v in sorted(trial.intermediate_values.items())]
        since_best = len(curve) - 1 - curve.index(best) if best in curve else len(curve)
        stalled = trial.user_attrs.get(attrs.EPOCHS_NO_IMPROVE, since_best)
        epochs = trial.user_attrs.get(attrs.EPOCHS) or self._max_epochs or 30
        if stalled >= max(2, epochs // 10):
            return f"no improvement for {stalled} epochs, behind the study's best"
        peers = [best_of(t) for t in done if epoch in t.intermediate_values]
        ahead = sum(value < best for value in peers)
        if len(curve) in (1, 3, 9, 27, 81, 243) and ahead >= max(1, (len(peers) + 1) // 3):
            return f"behind {ahead} of {len(peers)} trials at epoch {epoch}"
        return None
