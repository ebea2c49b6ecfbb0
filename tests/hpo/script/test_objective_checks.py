"""Pointed at a file that is no objective, ``run`` says so before it costs anything."""

import ast
import runpy
from pathlib import Path

import pytest
from objectives import HOLD
from yard import wait_until

from trialyard.hpo.errors import UsageError
from trialyard.hpo.script.loader import check_function, plain_program_notice

PLAIN = (
    HOLD
    + """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--learning-rate", type=float, default=0.5)

def main():
    print("noise\\n" * 5000)
    hold("training")
    print("val_loss", parser.parse_args().learning_rate)
    pathlib.Path("trained").touch()

main()
"""
)


def test_a_plain_program_is_announced_with_a_sweep_file_that_works(yard):
    yard.write("train.py", PLAIN)
    yard.hold("training")
    command = yard.start("run", "train.py", "--direction=minimize")
    wait_until(lambda: "will now run as it is" in command.err)
    yard.release("training")
    error = command.finish(2).err.rpartition("Error:")[2]
    yard.write("sweep.yaml", "\n".join(s for s in error.splitlines() if s.startswith("    ")))
    yard("run", "sweep.yaml", "--trials=1")
    (trial,) = yard.trials()
    assert trial.value == trial.params["learning_rate"]


def test_a_function_without_a_trial_is_refused_before_the_file_runs(yard):
    yard.write("train.py", PLAIN)
    error = yard("run", "train.py:main", "--direction=minimize", code=2).err
    assert "train.py:main cannot take a trial" in error and "sweep.yaml" in error
    assert sorted(path.name for path in yard.dir.iterdir()) == ["train.py"]


@pytest.mark.parametrize(
    ("source", "is_announced"),
    [
        ("# optuna\nparams = {'objective': 'binary'}\ndef f():\n    objective = 1", True),
        ("from optuna.samplers import TPESampler", False),
        ("from lib import make\nmake().optimize(f)", False),
        ("from lib import train as objective", False),
        ("if True:\n    def objective(trial): ...", False),
    ],
)
def test_what_counts_as_a_sign(source, is_announced):
    assert bool(plain_program_notice(Path("train.py"), ast.parse(source))) == is_announced


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("main = lambda model, loader: 0", r"main\(model, loader\)"),
        ("import argparse\ndef main(args: argparse.Namespace): ...", "Namespace"),
        ("import click\n@click.command()\ndef main(): ...", "command line"),
        ("import hydra\n@hydra.main(version_base=None)\ndef main(cfg): ...", "Hydra"),
        ("async def main(trial): ...", "async"),
    ],
)
def test_functions_that_cannot_take_a_trial(tmp_path, source, why):
    (file := tmp_path / "train.py").write_text(source)
    with pytest.raises(UsageError, match=why):
        check_function(file, "main", runpy.run_path(str(file))["main"])


def test_a_decorator_may_supply_the_other_arguments(yard):
    source = """
        import functools

        def with_data(function):
            return functools.wraps(function)(lambda trial: function(trial, 3))

        @with_data
        def train(trial, data):
            return data
    """
    yard.write("train.py", source)
    yard("run", "train.py:train", "--direction=minimize", "--trials=1")
    assert yard.trials()[0].value == 3
