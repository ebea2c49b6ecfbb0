"""The set-up has a thread, so the objective is sent, with a setting made in another module."""

import logging
import pickle
import threading

import meeting
import optuna

meeting.OFFSET, rows, stop = 100, [], threading.Event()
threading.Thread(target=stop.wait).start()


logging.basicConfig(filename="log.txt", level=logging.INFO)


class Model:
    pass


def objective(trial):
    logging.info("Trial %d", trial.number)
    pickle.dumps(Model())
    n = trial.suggest_int("n", 1, 4)
    meeting.meet()
    rows.append(trial.number)
    return meeting.OFFSET + n


study = optuna.create_study(sampler=optuna.samplers.BruteForceSampler())
study.optimize(objective)
stop.set()
print(sorted(trial.value for trial in study.trials), rows)
