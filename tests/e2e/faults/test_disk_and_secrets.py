import sys
from contextlib import closing

import pytest
import torch
from objectives import PLAIN, QUICK, TRAINING
from servers import free_port
from sqlalchemy import make_url
from yard import Yard, is_gone, wait_until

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
    command = (*RUN, "--trials", 30, "--pruner", "none", "--keep-best", 2)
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
    yard.write("tune.py", TRAINING.replace("patience=2", "patience=None"))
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


@pytest.mark.parametrize("form", ["user", "query"])
def test_a_password_reaches_no_argument_list_message_or_file(tmp_path, server, form):
    secret, url = "hunter2", make_url(server("postgres").new_database())
    url = url.set(password=secret) if form == "user" else url.set(query={"password": secret})
    url = url.render_as_string(hide_password=False)
    with closing(Yard(tmp_path, url)) as yard:
        fail = "    assert trial.number, (os.environ['URL'], trial.storage)\n    return x"
        yard.write("tune.py", PLAIN.replace("    return x", fail))
        yard.hold("1-2")
        variables = {"TRIALYARD_STORAGE": None, "URL": url}
        run = yard.start(*RUN, "--trials", 1, "--storage", url, env=variables)
        worker = yard.held("1-2")
        assert sys.executable in worker.cmdline()[0]
        assert not any(secret in " ".join(child.cmdline()) for child in run.descendants())
        yard.release("1-2")
        run.finish()
        assert "***" in yard.trials()[0].user_attrs["yard:error"]
        texts = [run.out, run.err, repr(yard.trials()), yard("status", "--json").out]
        texts += [p.read_text("latin-1") for p in (yard.dir / "runs").rglob("*") if p.is_file()]
        assert not any(secret in text for text in texts)


def test_a_new_trial_never_resumes_the_checkpoint_of_one_that_the_database_lost(yard):
    yard.write("tune.py", TRAINING.replace("patience=2", "patience=None"))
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
    yard(*RUN, "--trials", 2)
    assert yard.ledger() == [(1, epoch) for epoch in range(1, 11)]


@pytest.mark.parametrize("password", ["hunter2", "ab@cd?hunter2=x"])
@pytest.mark.parametrize("flag", [(), ("--storage",)])
def test_a_url_in_the_wrong_place_or_form_is_not_repeated(yard, flag, password):
    yard.write("tune.py", QUICK)
    url = f"postgresql://me:{password}@127.0.0.1:{free_port()}/db"
    assert "hunter2" not in yard(*RUN, *flag, url, code=2).err
