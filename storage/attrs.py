"""The ``yard:`` attributes that trials and studies carry. They are part of the stored format.

A value that is unknown is left out: one ``None`` makes a column of optuna-dashboard unsortable.
"""

from enum import StrEnum


class Outcome(StrEnum):
    FINISHED = "finished"
    PLATEAU = "plateau"
    DIVERGED = "diverged"
    PRUNED = "pruned"
    ERROR = "error"
    OOM = "oom"
    TIMEOUT = "timeout"
    CRASHED = "crashed"


# A trial's user attributes: how it ended.
OUTCOME = "yard:outcome"
ERROR = "yard:error"  # Why it failed, in one line.
REASON = "yard:reason"  # Why it was pruned, in one line.
SECONDS = "yard:seconds"  # Time spent on it, over all attempts, without the time between them.
RETRY_OF = "yard:retry_of"  # The failed trial whose parameters it took over.

# Where and how it runs. Paths are relative to --dir.
DIRECTION = "yard:direction"
WORKER = "yard:worker"
SEED = "yard:seed"
DIR = "yard:dir"
CHECKPOINT = "yard:checkpoint"  # The best epoch's weights.

# Its loop, as of the last finished epoch.
EPOCH = "yard:epoch"
EPOCHS = "yard:epochs"
ETA_SECONDS = "yard:eta_seconds"

# Its early-stopping state, as of the last report.
BEST = "yard:best"
BEST_EPOCH = "yard:best_epoch"
EMA = "yard:ema"
BEST_EMA = "yard:best_ema"
EPOCHS_NO_IMPROVE = "yard:epochs_no_improve"
PATIENCE = "yard:patience"

# A trial's system attribute, from `retry --resume`: {"number": int, "seed": int, "epochs": int}.
RESUMES = "yard:resumes"

# A study's system attributes.
SETTINGS = "yard:settings"
BUDGET = "yard:budget"  # {"trials": int | None, "epochs": int | None}
UUID = "yard:uuid"
METRIC_NAMES = "study:metric_names"  # Optuna's own.
