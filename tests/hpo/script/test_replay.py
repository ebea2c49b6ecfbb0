import re
import subprocess
import sys

import optuna
import pytest
from yard import COMMAND

import trialyard

NOISY = """
import random, sys
import numpy, optuna

def objective(trial):
    x = trial.suggest_float("x", 0, 1)
    layers = trial.suggest_categorical("layers", [(1,), (2, 3)])
    trial.report(x, 0)
    if trial.number == 1:
        raise ArithmeticError("the second one fails")
    if "stop" in sys.argv:
        breakpoint()
    return x + sum(layers) + random.random() + numpy.random.rand() + len(trial.study.user_attrs)

if __name__ == "__main__":
    study = optuna.create_study(study_name="own", storage="sqlite:///own.db", direction="maximize")
    study.set_user_attr("data", "toy")
    try:
        study.optimize(objective, n_trials=3, catch=ArithmeticError)
    finally:
        print("the code after optimize")
"""
FIT = """
import torch, trialyard

x = torch.linspace(-1, 1, 32)[:, None]
data = torch.utils.data.TensorDataset(x, 2 * x)

def objective(trial):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=trial.suggest_float("lr", 0.01, 0.1))
    train = torch.utils.data.DataLoader(data, batch_size=8, shuffle=True)
    return trialyard.fit(trial, model, optimizer, train=train, val=[data.tensors], epochs=3,
                         loss=torch.nn.functional.mse_loss)
"""


def typed_in(yard, text, *words, program=COMMAND):
    options = {"cwd": yard.dir, "env": yard.env, "timeout": 240, "text": True}
    return subprocess.run([*program, *words], input=text, capture_output=True, **options)


@pytest.fixture
def noisy(yard):
    yard.write("noisy.py", NOISY)
    yard.url = f"sqlite:///{yard.dir}/own.db"
    yard("run", "noisy.py")
    return yard


def test_a_replay_gives_the_same_value_and_leaves_the_study_alone(noisy):
    before, best = noisy.trials(), noisy.study().best_trial
    out = noisy("replay", "noisy.py").out
    assert f"Trial {best.number}: {best.value!r} (in the study: {best.value!r})" in out
    assert "after optimize" not in out

    again = noisy("replay", "noisy.py:objective", 2, "--storage", noisy.url)
    assert again.out.startswith(f"Trial 2: {before[2].value!r} ")
    assert "arguments" not in again.err
    assert len(list(noisy.dir.glob("runs/replays/*/trial-*"))) == 2
    assert "has no trial 9" in noisy("replay", "noisy.py", 9, code=2).err
    assert noisy.trials() == before


def test_debuggers_work(noisy):
    shown = f"x is {noisy.trials()[0].params['x']}"
    stopped = typed_in(noisy, "print('x is', x)\nc\n", "replay", "noisy.py", "0", "--", "stop")
    assert (stopped.returncode, shown in stopped.stdout) == (0, True)
    assert "Changed since the study ran: the arguments" in stopped.stderr

    pdb = [sys.executable, "-m", "pdb", "-m", "trialyard"]
    commands = "b noisy.py:8\nc\nprint('x is', x)\nc\n"
    assert shown in typed_in(noisy, commands, "replay", "noisy.py", "0", program=pdb).stdout

    failed = typed_in(noisy, "print('in', trial.number)\nq\n", "replay", "noisy.py", "1", "--pdb")
    assert (failed.returncode, "in 1" in failed.stdout) == (1, True)
    assert "ArithmeticError: the second one fails" in failed.stderr
    assert "after optimize" not in failed.stdout

    with pytest.raises(FileNotFoundError, match="trialyard replay"):
        _ = trialyard.load_best(dir=noisy.dir / "runs", storage=noisy.url, trial=0).weights


def test_from_the_winner_to_a_model(yard, monkeypatch):
    import torch

    monkeypatch.delenv("TRIALYARD_STORAGE", raising=False)
    yard.write("train.py", FIT)
    yard("run", "train.py", "--direction", "minimize", "--trials", 2)
    monkeypatch.chdir(yard.dir)
    best, trial = trialyard.load_best(), yard.study().best_trial
    assert (best.number, best.value, best.params) == (trial.number, trial.value, trial.params)
    model, x = torch.nn.Linear(1, 1), torch.linspace(-1, 1, 32)[:, None]
    model.load_state_dict(best.weights["model"])
    assert torch.nn.functional.mse_loss(model(x), 2 * x).item() == pytest.approx(best.value)

    out = yard("replay", "train.py").out
    assert out.startswith(f"Trial {best.number}: {best.value!r} ")
    weights = re.search("Weights: (.*)", out)[1]
    assert "replays" in weights
    assert torch.equal(torch.load(weights)["model"]["weight"], model.weight)


def test_load_best_says_what_is_missing(desk, tmp_path, monkeypatch):
    monkeypatch.delenv("TRIALYARD_STORAGE", raising=False)
    with pytest.raises(LookupError, match="with dir= or storage="):
        trialyard.load_best(dir=tmp_path / "nowhere")
    assert not (tmp_path / "nowhere").exists()
    name = desk.new_study(None, directions=["minimize"] * 2).study_name
    desk.add({"lr": 0.1}, values=[0, 1])
    desk.add({"lr": 0.2}, values=[1, 0])
    with pytest.raises(LookupError, match=r"trials 0, 1 are its Pareto front.*trial="):
        trialyard.load_best(name, dir=desk.dir)
    assert trialyard.load_best(name, dir=desk.dir, trial=1).value == [1, 0]


def test_a_file_that_a_replay_writes_over_the_studys_is_kept_in_its_own_folder(yard):
    script = """
        import pathlib, random
        def objective(trial):
            pathlib.Path(f"model-{trial.number}").write_text(repr(value := random.random()))
            return value
    """
    yard.write("tune.py", script)
    yard("run", "tune.py", "--direction", "minimize", "--trials", 1)
    out = yard("replay", "--seed", 8).out
    (own,) = yard.dir.glob("runs/replays/*/*/files/model-0")
    assert float((yard.dir / "model-0").read_text()) == yard.trials()[0].value
    assert float(own.read_text()) == pytest.approx(float(out.split()[2]), rel=1e-4)
    assert f"model-0 stays the study's. This run's is {own}" in out
    yard("best", "--out", "winner")
    assert "also wrote model-0" in (yard.dir / "winner/README.md").read_text()


def test_a_replay_does_not_go_on_from_the_trials_own_checkpoints(yard):
    script = """
        import contextlib, os, pathlib
        from glob import glob
        def opens(path):
            with contextlib.suppress(FileNotFoundError):
                return path.read_text()
        TESTS = [
            pathlib.Path.exists, os.path.isfile, opens, lambda path: glob(f"{path.stem}.*"),
            lambda path: path.name in os.listdir(), lambda path: [*path.parent.glob(path.name)],
        ]
        def objective(trial):
            total, number = 0, trial.number
            if not os.path.isdir("data"):
                os.mkdir("data"), [pathlib.Path(f"data/{n}.pt").write_text("1") for n in range(2)]
            assert len([open(name).read() for name in glob("data/*")]) == 2
            for letter, test in zip("abcdef", TESTS):
                for name in (f"{letter}-{number}.txt", f"{letter}-{'xy'[number]}.pt"):
                    saved = pathlib.Path(name)
                    total += 100 if test(saved) else 1
                    with open(saved, "x") as file:
                        file.write(str(os.getpid()))
                    assert test(saved)
            return total
    """
    yard.write("tune.py", script)
    yard("run", "tune.py", "--direction", "minimize", "--trials", 2)
    before = {path: path.read_text() for path in yard.dir.glob("?-*")}
    assert "Trial 0: 12.0 (in the study: 12.0)" in yard("replay", 0).out
    assert len(before) == 24 and before == {path: path.read_text() for path in before}


def test_a_replay_names_another_file_of_the_trial_that_it_has_read(yard):
    script = """
        import pathlib
        def objective(trial):
            if not (saved := pathlib.Path("last.txt")).exists():
                saved.write_text("1")
            (best := pathlib.Path(f"best-{trial.number}.txt")).write_text(saved.read_text())
            return float(best.read_text())
    """
    yard.write("tune.py", script)
    yard("run", "tune.py", "--direction", "minimize", "--trials", 1)
    said = yard("replay").err
    assert "has read last.txt" in said and "has read best" not in said


def test_a_replay_and_a_confirmation_leave_the_scripts_results_as_they_were(yard):
    script = """
        import optuna, os, pathlib, shutil
        shutil.rmtree("out", ignore_errors=True), os.system("rm -rf plots; mkdir out plots")
        report, done = open("report.txt", "w"), []
        os.path.exists("new.txt") and os.replace("new.txt", "old.txt")
        for name in "ab":
            study = optuna.create_study(study_name=name)
            study.optimize(lambda trial: len(done and open("done.txt").read()), n_trials=1)
            pathlib.Path("done.txt").write_text("".join(done := [*done, name]))
            with open("rows.txt", "a") as file:
                file.write(name)
        print("best", file=report), report.close()
        for name in ("out/model.txt", "plots/curve.txt", "new.txt"):
            pathlib.Path(name).write_text("final")
    """
    yard.write("tune.py", script)
    yard("run", "tune.py")
    before = {path: path.read_text() for path in yard.dir.glob("**/*.txt")}
    assert "1.0 (in the study: 1.0)" in yard("replay", "--study", "b").out
    yard("confirm", "--study", "b", "--seeds", 2, "--workers", 2)
    assert len(before) == 6 and before == {path: path.read_text() for path in before}


def test_a_replay_has_its_own_calls_objective_and_the_generator_where_it_stood(yard):
    script = """
        import optuna, random
        own, study = random.Random(0), optuna.create_study()
        for stage in (1, 2):
            study.optimize(lambda trial: stage + own.random(), n_trials=2)
    """
    yard.write("tune.py", script)
    yard("run", "tune.py")
    for trial in yard.trials()[1:3]:
        assert f"{trial.value!r} (in the study" in yard("replay", trial.number).out


def test_a_replay_that_is_terminated_puts_the_studys_file_back(yard):
    script = """
        import os, pathlib, signal
        def objective(trial):
            is_replay = pathlib.Path("model.txt").exists()
            pathlib.Path("model.txt").write_text(str(is_replay))
            return signal.raise_signal(signal.SIGTERM) if is_replay else 0
    """
    yard.write("tune.py", script)
    yard("run", "tune.py", "--direction", "minimize", "--trials", 1)
    yard("replay", code=130)
    assert (yard.dir / "model.txt").read_text() == "False"


def test_a_confirmation_calls_the_samplers_constraints_and_shows_no_run_its_twins(yard):
    script = """
        import optuna, random
        def objective(trial):
            trial.suggest_int("x", 0, 0)
            twins = [t for t in trial.study.trials if t.value and t.params == trial.params]
            return twins[0].value if twins else random.random()
        sampler = optuna.samplers.TPESampler(constraints_func=lambda t: [t.number - 1])
        optuna.create_study(sampler=sampler).optimize(objective, n_trials=1)
    """
    yard.write("tune.py", script)
    yard("run", "tune.py")
    assert "broke a constraint on 3 of 3 seeds" in yard("confirm", "--seeds", 3).out
    names = optuna.get_all_study_names(f"sqlite:///{yard.dir}/runs/studies.db")
    assert len({trial.value for name in names for trial in yard.trials(name)}) == 4


def test_a_replay_keeps_the_studys_safetensors_file(yard):
    script = """
        import numpy as np
        from safetensors.numpy import save_file
        def objective(trial):
            save_file({"w": (weights := np.random.rand(1))}, f"{trial.number}.safetensors")
            return weights.item()
    """
    yard.write("tune.py", script)
    yard("run", "tune.py", "--direction", "minimize", "--trials", 1)
    before = (yard.dir / "0.safetensors").read_bytes()
    yard("replay", "--seed", 8)
    (own,) = yard.dir.glob("runs/replays/*/*/files/0.safetensors")
    assert (yard.dir / "0.safetensors").read_bytes() == before != own.read_bytes()
