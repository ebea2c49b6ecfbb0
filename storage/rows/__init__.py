"""Reading and writing studies and trials in Optuna's tables."""
