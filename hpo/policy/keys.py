"""The attributes that the policy reads, beside those of ``storage.attrs``."""

# A trial's user attributes.
PAUSED = "paused"  # The value of yard:outcome while it is paused.
NO_PRUNE = "yard:no_prune"  # True: it is never pruned or paused.
LR_RATIO = "yard:lr_ratio"  # The last epoch's learning rate over the highest so far.
LR_SCHEDULED = "yard:lr_scheduled"  # Whether a schedule was seen. Absent if the loop can't tell.

# A study's system attributes.
FROM = "yard:from"  # The name of an earlier study in the same storage.
