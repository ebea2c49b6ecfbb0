"""An RDBStorage with a heartbeat, and load_study with create_study as its fallback."""

import optuna

storage = optuna.storages.RDBStorage(
    "sqlite:///tuning.db", engine_kwargs={"connect_args": {"timeout": 30}}, heartbeat_interval=60
)
try:
    study = optuna.load_study(study_name="net", storage=storage)
except KeyError:
    study = optuna.create_study(study_name="net", storage=storage, direction="maximize")
    study.enqueue_trial({"depth": 9})

study.optimize(lambda trial: trial.suggest_int("depth", 1, 9), n_trials=8)
print(len(study.trials), "trials,", study.direction.name)
print(study.best_params)
