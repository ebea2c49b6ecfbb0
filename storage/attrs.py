"""The ``yard:`` attributes that trials and studies carry. They are part of the stored format.

A value that is unknown is left out: one ``None`` makes a column of optuna-dashboard unsortable.
"""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any


class Outcome(StrEnum):
    FINISHED = "finished"
    PLATEAU = "plateau"
    DIVERGED = "diverged"
    PRUNED = "pruned"
    ERROR = "error"
    OOM = "oom"
    TIMEOUT = "timeout"
    CRASHED = "crashed"
    PAUSED = "paused"  # Not an end: the trial is waiting, and may go on.


# A trial's user attributes: how it ended.
OUTCOME = "yard:outcome"
ERROR = "yard:error"  # Why it failed, in one line.
REASON = "yard:reason"  # Why it was pruned, in one line.
SECONDS = "yard:seconds"  # Time spent on it, over all attempts, without the time between them.
RETRY_OF = "yard:retry_of"  # The failed trial whose parameters it took over.

# How it was queued.
NO_PRUNE = "yard:no_prune"  # True: it is never pruned or paused.
BASELINE = "yard:baseline"  # True: it is the user's own setting, from --baseline.
FROM_TRIAL = "yard:from_trial"  # The earlier study's trial whose parameters it took, with --from.
CONFIRMS = "yard:confirms"  # For a run of `confirm`: the trial whose parameters it took.

# Where and how it runs. Paths are relative to --dir.
DIRECTION = "yard:direction"
WORKER = "yard:worker"
SEED = "yard:seed"
DIR = "yard:dir"
CHECKPOINT = "yard:checkpoint"  # The best epoch's weights.
OWN_DIR = "yard:own_dir"  # What `trial_dir` gave it. This one is absolute.

# Its loop, as of the last finished epoch.
EPOCH = "yard:epoch"
EPOCHS = "yard:epochs"
ETA_SECONDS = "yard:eta_seconds"
LR_RATIO = "yard:lr_ratio"  # That epoch's learning rate over the highest so far.
LR_SCHEDULED = "yard:lr_scheduled"  # Whether a schedule was seen. Absent if the loop can't tell.

# What it cost, stored only under a limit of time. A set-up includes ending the trial before.
EPOCH_SECONDS = "yard:epoch_seconds"
START_SECONDS = "yard:start_seconds"
RESUME_SECONDS = "yard:resume_seconds"

# If it trained more than once, as in k-fold: the sums over all its calls.
TOTAL_EPOCH = "yard:total_epoch"
TOTAL_EPOCHS = "yard:total_epochs"

# Under `cross_validate`.
FOLDS = "yard:folds"  # How many there are.
FOLD_VALUES = "yard:fold_values"  # Of those that have finished.
FOLD_CHECKPOINTS = "yard:fold_checkpoints"  # Each one's best weights, or "".

OBJECTIVE = "yard:objective_"  # Followed by an objective's index: what `set_objective` gave.

# Its early-stopping state, as of the last report.
BEST = "yard:best"
BEST_EPOCH = "yard:best_epoch"
EMA = "yard:ema"
BEST_EMA = "yard:best_ema"
EPOCHS_NO_IMPROVE = "yard:epochs_no_improve"
PATIENCE = "yard:patience"

# A trial's system attributes.
RESUMES = "yard:resumes"  # From `retry --resume`: {"number": int, "seed": int, "epochs": int}
CONFIRM_RUN = "yard:confirm_run"  # {"torch_seed": int | None}, at its end.
CODE_VERSION = "yard:code_version"  # Which version of the study's code ran it, from 1.
PAUSED_AT = "yard:paused_at"  # The epoch after which it was last paused.
PAUSE_COST = "yard:pause_cost"  # {"bytes": int, "seconds": float, "epoch_seconds": float}
REPORT = "yard:report_"  # With several objectives. Followed by a count: [step, value as text].
REPORTS = "yard:reports"  # How many of those the last attempt has made.
ATTEMPTS = "yard:attempts"  # If it had several: [worker, start, end], in seconds since its start.

# A study's system attributes.
SETTINGS = "yard:settings"
CODE = "yard:code"  # Its latest version. See hpo/study/source.py.
BUDGET = "yard:budget"  # {"trials": int | None, "epochs": int | None}
UUID = "yard:uuid"
FROM = "yard:from"  # The name of the earlier study that it starts from.
NO_PAUSING = "yard:no_pausing"  # Why it pauses no more trials. Empty after --pause.
CONFIRMATION = "yard:confirmation"  # It holds the runs of `confirm`. See hpo/study/confirm.py.
HANDED_OVER = "yard:handed_over"  # In the copy of `best --out`: [its trial, the number of trials]
METRIC_NAMES = "study:metric_names"  # Optuna's own. It renames `trials_dataframe`'s columns.
MONITOR = "dashboard:objective_names"  # A list with the reported value's name.

# A study's user attribute: a copy of the above. See rows/study_rows.py.
BACKUP = "yard:backup"


def metric_names(study_attrs: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(study_attrs.get(METRIC_NAMES) or study_attrs.get(MONITOR) or ())


def users_own(user_attrs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in user_attrs.items() if not key.startswith("yard:")}


def known_objectives(trial: Any, count: int) -> list[float | None]:
    """What ``set_objective`` was told of each of a study's ``count`` objectives."""
    stored = trial.user_attrs
    values = (stored.get(f"{OBJECTIVE}{index}") for index in range(count))
    return [value if isinstance(value, int | float) else None for value in values]


def curve_objective(trial: Any) -> int | None:
    """The index of a live trial's one objective that is not known yet, if there is just one."""
    if (count := len(trial.study.directions)) == 1:
        return 0
    known = known_objectives(trial, count)
    return known.index(None) if known.count(None) == 1 else None
