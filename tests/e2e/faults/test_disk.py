import pytest
import torch
from objectives import QUICK, SAVING
from yard import is_gone, wait_until

RUN = ("run", "tune.py", "--direction", "minimize")

WEIGHTS = """
import optuna, torch, trialyard

def objective(trial):
    value = trial.suggest_int("value", 0, 5)
    with trialyard.observe(trial, epochs=2, checkpoint={"model": torch.nn.Linear(1, 1)}) as run:
        for epoch in run.epochs():
            run.report(value)
    if trial.number % 5 == 4:
        raise optuna.TrialPruned
    return run.best
"""


def saved(yard, name):
    return {
        trial.number: [path.name for path in yard.folder(trial).rglob("*.pt")]
        for trial in yard.trials(name)
        if any(yard.folder(trial).rglob("*.pt"))
    }


def test_only_the_best_weights_of_the_top_trials_are_kept(yard):
    yard.write("tune.py", WEIGHTS)
    command = (*RUN, "--trials", 15, "--pruner", "none", "--keep-best", 2)
    for runner in [yard.start(*command) for _ in range(2)]:
        runner.finish()
    complete = [trial for trial in yard.trials() if trial.state.name == "COMPLETE"]
    top = sorted(complete, key=lambda trial: (trial.value, trial.number))[:2]
    assert saved(yard, "tune") == {trial.number: ["best.pt"] for trial in top}
    assert "model" in torch.load(yard.json("best")["checkpoint"])
    yard(*RUN, "--study", "all", "--trials", 5, "--keep-best", "all")
    yard(*RUN, "--study", "all", "--trials", 6)
    assert saved(yard, "all") == {number: ["best.pt"] for number in range(6)}


@pytest.mark.parametrize(("damage", "first_epoch"), [("torn", 3), ("gone", 1)])
def test_a_trial_resumes_from_what_is_left_on_disk(yard, damage, first_epoch):
    yard.write("tune.py", SAVING)
    yard(*RUN, "--trials", 1, "--seed", 1, "--study", "calm")
    yard.hold("0-4")
    run = yard.start(*RUN, "--trials", 1, "--seed", 1)
    yard.held("0-4")
    run.kill()
    run.wait()
    checkpoints = sorted(yard.folder(yard.trials("tune")[0]).rglob("resume-*"))
    for path in checkpoints[-1:] if damage == "torn" else checkpoints:
        path.write_bytes(path.read_bytes()[:999]) if damage == "torn" else path.unlink()
    (yard.dir / "ledger").unlink()
    yard.release("0-4")
    yard(*RUN)
    assert yard.ledger() == [(0, epoch) for epoch in range(first_epoch, 11)]
    assert yard.trials("tune")[0].intermediate_values == yard.trials("calm")[0].intermediate_values


def test_delete_asks_first_and_touches_only_its_own_study(any_yard):
    yard = any_yard
    yard.write("tune.py", QUICK)
    for name in ("a/b", "a_b"):
        yard(*RUN, "--trials", 2, "--study", name)
    gone, kept = (yard.folder(yard.trials(name)[0]) for name in ("a/b", "a_b"))
    assert "Nothing was deleted" in yard("delete", "--study", "a/b", code=2).err
    assert gone.exists()
    with yard.write("answer", "y\n").open() as answer:
        yard("delete", "--study", "a/b", stdin=answer)
    assert [study["study"] for study in yard.json("list")] == ["a_b"]
    assert (gone.parent.exists(), kept.exists(), len(yard.trials("a_b"))) == (False, True, 2)


@pytest.mark.parametrize("name", ["../../escape", "/tmp", "..", "-rf \x1b[2J"])
def test_a_studys_name_cannot_leave_the_folder(yard, name):
    yard.write("tune.py", QUICK)
    done = yard(*RUN, "--trials", 1, f"--study={name}")
    assert yard.folder(yard.trials(name)[0]).resolve().parents[1] == yard.dir.resolve() / "runs"
    assert "\x1b" not in done.out + done.err + yard("list").out + yard("status").out


def test_a_new_trial_never_resumes_the_checkpoint_of_one_that_the_database_lost(yard):
    yard.write("tune.py", SAVING)
    yard(*RUN, "--trials", 1, "--sampler", "random", "--pruner", "none")
    backup = (yard.dir / "runs/studies.db").read_bytes()
    yard.hold("1-4")
    run = yard.start(*RUN, "--trials", 2)
    worker = yard.held("1-4")
    run.kill()
    wait_until(lambda: is_gone(worker))
    for file in [*yard.dir.glob("runs/studies.db-*"), yard.dir / "ledger", yard.dir / "hold-1-4"]:
        file.unlink()
    (yard.dir / "runs/studies.db").write_bytes(backup)
    yard.study().enqueue_trial({"lr": 0.0123})  # With the same parameters it is the same trial.
    yard(*RUN, "--trials", 2)
    assert yard.ledger() == [(1, epoch) for epoch in range(1, 11)]
