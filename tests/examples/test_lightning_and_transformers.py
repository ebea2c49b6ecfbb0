"""The examples of both frameworks under the real command, with real signals."""

import runpy
import signal

import pytest
import torch
from objectives import HOLD
from yard import ROOT

import trialyard

EXAMPLES = ROOT / "examples"
OPTIONS = ["--direction", "maximize", "--seed", 1]
OPTIONS += ["--sampler", "policy.py:ByNumber", "--pruner", "policy.py:pruner"]

# A good learning rate for the first trial, and a poor one for the second.
POLICY = """
import optuna

class ByNumber(optuna.samplers.RandomSampler):
    def __init__(self):
        super().__init__()

    def sample_independent(self, study, trial, name, space):
        rate = [0.01, 0.0003][trial.number]
        return {"lr": rate, "width": 32, "dropout": 0.1}[name]

def pruner():
    return optuna.pruners.MedianPruner(n_startup_trials=1)
"""

# The example as it is, with a ledger of its steps. It can be held before each: TRIAL-STEP.
WATCHED = """
import functools, runpy, trialyard

class Ledger(trialyard.Observer):
    every_n_steps = 1

    def on_step_start(self, progress):
        hold(f"{{progress.trial}}-{{progress.global_step}}")
        with open("ledger", "a") as ledger:
            print(progress.trial, progress.global_step, file=ledger)

trialyard.fit_{name} = functools.partial(trialyard.fit_{name}, observers=[Ledger()])
objective = runpy.run_path({path!r})["objective"]
"""


def lightning_accuracy(example, best):
    model = best.load_into(example["Classifier"](**best.params)).eval()
    images, labels = example["datasets"]()[1].tensors
    return (model(images).argmax(1) == labels).double().mean().item()


def transformers_accuracy(example, best):
    model = best.load_into(example["make_model"](best.params["dropout"])).eval()
    batch = torch.utils.data.default_collate(example["datasets"]()[1])
    return (model(**batch).logits.argmax(1) == batch["labels"]).double().mean().item()


@pytest.mark.parametrize(
    ("name", "accuracy"),
    [("lightning", lightning_accuracy), ("transformers", transformers_accuracy)],
)
def test_a_study_prunes_keeps_the_best_model_and_survives_a_signal(yard, name, accuracy):
    path = str(EXAMPLES / f"{name}_digits.py")
    yard.write("policy.py", POLICY)
    yard.write("watched.py", HOLD + WATCHED.format(name=name, path=path))
    command = ["run", "watched.py", *OPTIONS, "--trials", 2, "--grace", 120]
    yard.hold("0-38")  # Between two validations, in the second pass over the data.
    runner = yard.start(*command)
    worker = yard.held("0-38")
    # Slurm signals every process of a job.
    runner.send_signal(signal.SIGTERM)
    worker.send_signal(signal.SIGTERM)
    yard.release("0-38")
    assert "Traceback" not in runner.finish(code=None).err
    assert yard.ledger()[-1] == (0, 38)

    yard(*command)
    steps = [step for trial, step in yard.ledger() if trial == 0]
    assert steps == list(range(steps[-1] + 1))
    assert [trial.state.name for trial in yard.trials()] == ["COMPLETE", "PRUNED"]
    best = trialyard.load_best(dir=yard.dir / "runs")
    assert best.value > 0.85
    assert accuracy(runpy.run_path(path), best) == pytest.approx(best.value, abs=1e-5)


def test_hyperparameter_search_runs_unchanged(yard):
    run = yard("run", EXAMPLES / "transformers_search.py")
    trials = yard.trials()
    assert len(trials) == 4 and list(trials[0].intermediate_values) == [20, 40, 60]
    assert f"objective={yard.study().best_value}" in run.out
