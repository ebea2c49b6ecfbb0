"""The set-up has a thread, so the objective is sent, with a setting made in another module."""

import threading

import meeting
import optuna

meeting.OFFSET, rows, stop = 100, [], threading.Event()
threading.Thread(target=stop.wait).start()


def objective(trial):
    meeting.meet()
    rows.append(trial.number)
    return meeting.OFFSET + trial.suggest_int("n", 1, 4)


study = optuna.create_study(sampler=optuna.samplers.BruteForceSampler())
study.optimize(objective)
stop.set()
print(sorted(trial.value for trial in study.trials), rows)
