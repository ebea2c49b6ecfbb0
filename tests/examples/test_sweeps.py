"""The argparse and Hydra examples, unedited, each tuned from its sweep file and killed once."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from yard import ROOT, is_gone, wait_until

PATH = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


@pytest.mark.parametrize(
    ("name", "argument", "epochs", "checkpoint"),
    [("argparse_app", "--epochs=25", 25, "last.pt"), ("hydra_app", "epochs=150", 150, "last.pkl")],
)
def test_a_killed_trial_goes_on_from_its_own_checkpoint(yard, name, argument, epochs, checkpoint):
    shutil.copytree(ROOT / "examples" / name, yard.dir, dirs_exist_ok=True)
    assert "trialyard" not in (yard.dir / "train.py").read_text()
    assert len((yard.dir / "sweep.yaml").read_text().splitlines()) <= 10
    # More epochs than usual, so that the kill comes before the last.
    words = ("run", "sweep.yaml", "--trials=1", "--seed=1", "--", argument)
    first = yard.start(*words, env=PATH)
    wait_until(lambda: list(yard.dir.glob(f"runs/*/trial-0000/files/{checkpoint}")))
    family = first.descendants()
    first.kill()
    wait_until(lambda: all(map(is_gone, family)))

    yard(*words, env=PATH)
    (trial,) = yard.trials()
    assert sorted(trial.intermediate_values) == list(range(1, epochs + 1))
    assert trial.value == max(trial.intermediate_values.values()) > 0.5
    log = (yard.folder(trial) / "output.log").read_text()
    assert log.partition("attempt 2")[2].count("val_acc") in range(1, epochs)
