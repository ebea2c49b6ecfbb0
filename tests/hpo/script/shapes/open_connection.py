"""Trials insert into a database in memory, which no other process could share."""

import sqlite3

import optuna

database = sqlite3.connect(":memory:")
database.execute("create table rows(n)")


def objective(trial):
    database.execute("insert into rows values(?)", [trial.number])
    return trial.suggest_int("n", 1, 1)


optuna.create_study().optimize(objective, n_trials=3)
print(database.execute("select n from rows").fetchall())
