"""CPU time and peak memory of export and enqueue at 10,000 trials, beside `optuna trials`."""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

TRIALS, PARAMETERS, EPOCHS = 10_000, 8, 20


def fill(root):
    import optuna

    from trialyard.hpo.study.enqueue import enqueue
    from trialyard.hpo.study.locator import StudyLocator
    from trialyard.storage import Storage

    optuna.create_study(study_name="s", storage=Storage(f"sqlite:///{root}/studies.db"))
    space = {f"p{i}": optuna.distributions.FloatDistribution(0, 1) for i in range(PARAMETERS)}
    trials = [
        optuna.trial.create_trial(
            params={name: random.random() for name in space},
            distributions=space,
            value=random.random(),
            intermediate_values={epoch: random.random() for epoch in range(EPOCHS)},
            user_attrs={"yard:outcome": "finished", "yard:epoch": EPOCHS, "yard:best_epoch": 7},
        )
        for _ in range(TRIALS)
    ]
    enqueue(StudyLocator(root=Path(root)), trials)


def measure(command, output):
    program, *words = command.split()
    with output.open("wb") as file:
        process = subprocess.Popen(
            [Path(sys.executable).with_name(program), *words],
            stdout=file,
            stderr=subprocess.DEVNULL,
            cwd=output.parent,
        )
        _, status, used = os.wait4(process.pid, 0)
    assert status == 0, command
    print(f"{used.ru_utime + used.ru_stime:5.1f} s {used.ru_maxrss / 1024:5.0f} MiB  {command}")


def main():
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        # In another process: a child's peak memory starts from its parent's.
        subprocess.run([sys.executable, __file__, folder], check=True)
        measure("trialyard export --dir .", root / "trials.csv")
        measure("trialyard export --dir . --format json", root / "trials.json")
        measure("optuna trials --storage sqlite:///studies.db --study-name s -f json", root / "out")
        measure("trialyard enqueue --dir . --from trials.csv", root / "out")


if __name__ == "__main__":
    fill(sys.argv[1]) if sys.argv[1:] else main()
