"""Writing a small Optuna script for a test, and reading the warnings that it gets."""

import textwrap

HEAD = """
import csv, json, os, shutil, sys, time
from pathlib import Path
import optuna

def draw(trial):
    return trial.suggest_float("x", 0, 1)

def until(condition):
    while not condition():
        time.sleep(0.02)

def meet(trial):
    "No trial ends before two workers have one."
    Path(f"worker-{os.getpid()}").touch()
    until(lambda: len(list(Path().glob("worker-*"))) >= 2)
    return draw(trial)

def in_pairs(trial):
    "Trials 0 and 1 run at once, and so do 2 and 3, so that two workers have half each."
    Path(f"begun-{trial.number}").touch()
    until(Path(f"begun-{trial.number ^ 1}").exists)
    return draw(trial)
"""


def script(yard, body):
    yard.write("tune.py", HEAD + textwrap.dedent(body))


def warnings_of(command):
    return [line for line in command.err.splitlines() if line.startswith("Warning")]


def the_warning(command):
    found = warnings_of(command)
    assert len(found) == 1, command.err
    return found[0]
