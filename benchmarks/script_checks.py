"""What watching a script's habits adds to a trial of one second.

    python benchmarks/script_checks.py

The checks cost time before and after a trial, and at each of Python's audit events during it.
Both are measured in CPU time, for a script with more variables than the checks look at.
"""

import json
import os
import sys
import tempfile
import time
from copy import deepcopy
from pathlib import Path
from statistics import median
from types import ModuleType

import optuna
import torch

from trialyard.hpo.gpus import VARIABLES
from trialyard.hpo.script.habits import ScriptHabits
from trialyard.hpo.script.setup_files import SetUpFiles
from trialyard.hpo.script.spec import ObjectiveSpec
from trialyard.hpo.study.config import RunnerConfig, Target

TABLES = {f"table{i}": {f"row{j}": [j, float(j)] for j in range(64)} for i in range(64)}
CONFIG = {"lr": 0.1, "name": ""}


def objective(trial):
    CONFIG["lr"], CONFIG["name"] = trial.suggest_float("lr", 0, 1), f"trial-{trial.number}"
    Path(f"result-{trial.number}.json").write_text(json.dumps(CONFIG))
    return CONFIG["lr"]


def train_for_a_second():
    data = torch.utils.data.TensorDataset(torch.randn(512, 32), torch.randn(512, 1))
    model = torch.nn.Linear(32, 1)
    optimizer, end = torch.optim.Adam(model.parameters()), time.process_time() + 1
    while time.process_time() < end:
        for x, y in torch.utils.data.DataLoader(data, batch_size=32, shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()


def seconds(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def audit_events():
    for _ in range(200_000):
        id(None)


def main():
    script = Path(__file__).resolve()
    # The variables of a second module are looked at too.
    sys.modules["helpers"] = helpers = ModuleType("helpers")
    vars(helpers).update(__file__=str(script.with_name("helpers.py")), TABLES=deepcopy(TABLES))
    os.chdir(tempfile.mkdtemp())
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler())
    train_for_a_second()  # It imports what it needs.
    unheard = min(seconds(audit_events) for _ in range(5))
    plain = median(seconds(lambda: objective(study.ask())) for _ in range(20))

    setup = SetUpFiles(RunnerConfig(target=Target(file=script), root=Path("runs").absolute()))
    setup.finish()
    spec = ObjectiveSpec(objective=objective, callbacks=[print])
    devices = {name: os.environ.get(name) for name in VARIABLES}
    habits = ScriptHabits(spec, setup, Path("runs/study").absolute(), devices, print)

    def watched_trial():
        trial = study.ask()
        habits.call_objective(trial)
        habits.before_callbacks()
        habits.after_callbacks(optuna.trial.create_trial(value=0.5))
        habits.end_trial()

    around = median(seconds(watched_trial) for _ in range(20)) - plain
    each = (min(seconds(audit_events) for _ in range(5)) - unheard) / 200_000
    events = []
    sys.addaudithook(lambda event, arguments: events.append(None))
    train_for_a_second()
    print(f"Around a trial:  {around * 1e3:.1f} ms")
    print(f"Audit events:    {len(events):,} in a second of training, {each * 1e9:.0f} ns each")
    print(f"Added to 1 s:    {around + len(events) * each:.2%}")


if __name__ == "__main__":
    main()
