"""trialyard's side of the race, for `trialyard run`. ``RACE_JOB`` names the job."""

import os

import optuna
from jobs import JOBS

import trialyard

JOB = JOBS[os.environ["RACE_JOB"]]
JOB.warm_up()


def objective(trial: optuna.Trial) -> float:
    training = JOB.build(JOB.suggest(trial))
    with trialyard.observe(trial, epochs=JOB.epochs, checkpoint=JOB.parts(training)) as run:
        for _ in run.epochs():
            run.report(JOB.train_epoch(training))
    return run.best
