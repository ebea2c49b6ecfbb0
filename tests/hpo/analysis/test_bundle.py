"""``best --out``, and following its README."""

import json
import os
import re
import shutil
import stat
from pathlib import Path

import pytest
from yard import COMMAND

import trialyard

# Two stages, a storage of its own, an imported module, a secret, and unseeded draws everywhere.
SCRIPT = """
    import random, sys, numpy, optuna, trialyard
    from parts.loss import loss

    shift = numpy.random.default_rng().random() + len(next(iter({"a", "bb", "ccc", "dddd"})))
    scale = float(sys.argv[2])

    def objective(trial):
        value = scale * loss(trial.suggest_float("x", 0, 1)) + shift + random.random() / 100
        (trialyard.trial_dir(trial) / "model.txt").write_text(repr(value))
        (trialyard.trial_dir(trial) / "args.txt").write_text(repr(sys.argv))
        trial.set_user_attr("args", {"words": sys.argv})
        return value

    first = optuna.create_study(study_name="first", storage="sqlite:///own.db")
    first.optimize(objective, n_trials=2)
    shift += first.best_value
    second = optuna.create_study(study_name="the second", storage="sqlite:///own.db")
    second.optimize(objective, n_trials=3)
"""
TOKEN = "hf_Fake0123456789abc"


def follow_the_readme(yard, folder):
    """In another place, once all that the study had is gone. Returns the value that it gives."""
    moved = Path(shutil.move(folder, yard.dir.parent / "colleague"))
    shutil.rmtree(yard.dir)
    yard.dir.mkdir()
    (command,) = re.findall(r"(?ms)^```sh\n(.*?)^```", (moved / "README.md").read_text())
    path = {"PATH": f"{Path(COMMAND[0]).parent}:{os.environ['PATH']}"}
    done = yard("-c", f"cd '{moved}' && {command}", program=["sh"], env=path)
    return moved, float(re.search(r"^Trial \d+: (\S+)", done.out, re.M)[1])


def test_the_readme_trains_a_scripts_winner_again_to_the_same_value(yard):
    yard.write("tune.py", SCRIPT)
    yard.write("parts/__init__.py", "")
    yard.write("parts/loss.py", "def loss(x): return x * x")
    yard("run", "tune.py", "--", "--scale", 3, "--token", TOKEN)
    yard.write("parts/loss.py", "def loss(x): return 'edited since'")
    where = ("--storage", "sqlite:///own.db", "--study", "the second")
    done = yard("best", *where, "--out", "out/winner", "--json")
    best, folder = json.loads(done.out), yard.dir / "out/winner"
    assert "holds the study's source" in done.err
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert not [p for p in folder.rglob("*") if p.is_file() and TOKEN.encode() in p.read_bytes()]
    facts = json.loads((folder / "trial.json").read_text())
    assert (facts["params"], facts["seed"]) == (best["params"], best["seed"])
    assert {"python", "numpy", "trialyard"} <= facts["packages"].keys()

    moved, value = follow_the_readme(yard, folder)
    assert value == best["value"]
    own = trialyard.load_best("the second", dir=moved / "runs").dir
    assert float((own / "model.txt").read_text()) == value


def test_a_sweeps_winner_comes_with_the_version_of_the_program_that_it_ran(yard):
    sweep = """
        command: python code/train.py {x} {seed}
        monitor: loss
        direction: minimize
        parameters: {x: {low: 0.0, high: 1.0}}
    """
    program = "import sys; print(f'loss: {float(sys.argv[1]) + int(sys.argv[2]) % 7 + OFFSET}')"
    yard.write("sweeps/small.yaml", sweep)
    for trials, offset in ((1, "0"), (2, "100")):
        yard.write("code/train.py", program.replace("OFFSET", offset))
        yard("run", "sweeps/small.yaml", "--trials", trials, "--accept-changes")
    versions = "2 versions of its code: 1 trial of version 1, 1 trial of version 2"
    exported = yard("export", "--format=json")
    assert [trial["code_version"] for trial in json.loads(exported.out)] == [1, 2]
    done = yard("best", "--out", "winner")
    assert "Code:    version 1" in done.out and versions in done.err and versions in exported.err
    assert follow_the_readme(yard, yard.dir / "winner")[1] == json.loads(exported.out)[0]["value"]


def test_a_study_without_source_says_so_and_a_front_needs_a_choice(desk, tmp_path):
    desk.new_study(None, directions=["minimize"] * 2)
    for values in ([1, 2], [2, 1]):
        desk.add({"lr": 0.1}, values=values)
    out = ("best", "--out", str(tmp_path / "winner"))
    assert "Choose one with --trial" in desk(*out, code=2).stderr
    assert "lacks the source" in desk(*out, "--trial=1").stderr
    assert "trialyard replay FILE 1" in (tmp_path / "winner/README.md").read_text()
    runs = tmp_path / "winner/runs"
    assert trialyard.load_best(dir=runs, storage=f"sqlite:///{runs}/studies.db").number == 1


@pytest.mark.parametrize(
    ("out", "why"), [(".", "exists"), ("kept", "exists"), ("kept/a", "Cannot")]
)
def test_nothing_is_overwritten(desk, tmp_path, out, why):
    (tmp_path / "kept").write_text("mine")
    assert why in desk("best", "--out", str(tmp_path / out), code=2).stderr
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("kept", "mine")]
