from contextlib import closing
from types import SimpleNamespace

import optuna
import pytest
from click.testing import CliRunner
from objectives import QUICK
from servers import free_port

from trialyard.hpo.cli import main
from trialyard.storage import Storage

GOOD = ("tune.py", "--direction", "minimize", "--trials", 1)


def assert_refused(done, *words):
    assert done.returncode == 2, done.err
    assert done.err.count("Error: ") == 1, done.err
    assert "Traceback" not in done.err
    assert all(word in done.err for word in words), done.err


@pytest.fixture
def refused(tmp_path, monkeypatch):
    """Runs a command in this process, in a folder of its own, and checks its one message."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TRIALYARD_STORAGE", raising=False)

    def run(arguments, *words):
        done = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert_refused(SimpleNamespace(returncode=done.exit_code, err=done.stderr), *words)

    return run


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("nothing.py",), "does not exist"),
        ((*GOOD, "--trials", "0"), "--trials"),
        ((*GOOD, "--workers", "-1"), "--workers"),
        ((*GOOD, "--seed", "1.5"), "--seed"),
        ((*GOOD, "--timeout", "nan"), "15m"),
        ((*GOOD, "--lease-timeout", "0.01"), "at least"),
        ((*GOOD, "--keep-best", "0"), "'all'"),
        ((*GOOD, "--sampler", "tep"), "Did you mean 'tpe'"),
        ((*GOOD, "stray", "--", "--own"), "after `--`"),
    ],
)
def test_a_bad_option_gets_one_message_and_leaves_nothing(refused, tmp_path, arguments, words):
    (tmp_path / "tune.py").write_text(QUICK)
    refused(["run", *arguments], words)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("tune.py:objectve", "--direction", "minimize"), "It has objective"),
        (("empty.py", "--direction", "minimize"), "no function 'objective'"),
        (("tune.py",), "--direction minimize"),
        ((*GOOD, "--storage", "studies.db"), "sqlite:///"),
        ((*GOOD, "--storage", "sqlite://"), "in memory"),
        ((*GOOD, "--storage", "postgresql+psycopg2://127.0.0.1/x"), "not installed"),
        ((*GOOD, "--storage", "postgresql://127.0.0.1:{port}/x"), "server is running"),
        ((*GOOD, "--storage", "sqlite:////proc/none/x.db"), "can write to"),
        ((*GOOD, "--dir", "/proc/none"), "--dir"),
        ((*GOOD, "--dir", "tune.py"), "--dir"),
        ((*GOOD, "--sampler", "empty.py:make"), "no function 'make'"),
        ((*GOOD, "--pruner", "empty.py:dict_"), "BasePruner"),
        ((*GOOD, "--study", "x" * 600), "512"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(yard, arguments, words):
    yard.write("tune.py", QUICK)
    yard.write("empty.py", "def dict_(): return {}")
    arguments = [str(word).format(port=free_port()) for word in arguments]
    assert_refused(yard("run", *arguments, code=2), words)
    assert not (yard.dir / "runs").exists()


@pytest.mark.parametrize("source", ["import no_such_module", "def objective(:", "1 / 0"])
@pytest.mark.parametrize("target", ["tune.py", "tune.py:objective"])
def test_an_error_at_import_shows_the_users_traceback_once(yard, source, target):
    yard.write("tune.py", source)
    done = yard("run", target, "--direction", "minimize", "--workers", 3, code=2)
    frames = [line for line in done.err.splitlines() if line.startswith("  File ")]
    assert len(frames) == 1
    assert 'tune.py", line 1' in frames[0]
    assert not (yard.dir / "runs").exists()


def test_a_setting_that_conflicts_with_the_study_changes_nothing(yard):
    yard.write("tune.py", QUICK)
    yard("run", *GOOD, "--seed", 1, "--sampler", "random")
    conflicts = ["--direction=maximize", "--seed=2", "--sampler=tpe", "--pruner=median"]
    for flag in conflicts:
        done = yard("run", "tune.py", "--trials", 9, flag, code=2)
        assert_refused(done, f"Drop {flag.partition('=')[0]}")
    assert_refused(yard("run", "tune.py", "--study", "new", code=2), "--direction")
    assert [(s["study"], s["budget"]) for s in yard.json("list")] == [("tune", 1)]


def test_a_joiner_must_give_a_factory_again(yard):
    yard.write("tune.py", QUICK)
    yard.write("own.py", "from optuna.samplers import RandomSampler")
    yard("run", *GOOD, "--sampler", "own.py:RandomSampler")
    assert_refused(yard("run", "tune.py", code=2), "--sampler FILE:FACTORY again")
    assert b"own.py" not in b"".join(p.read_bytes() for p in yard.dir.glob("runs/studies.db*"))


@pytest.mark.parametrize("command", ["status", "best", "stop", "delete", "logs 0", "retry 0"])
def test_other_commands_make_no_database(refused, tmp_path, command):
    refused(command.split(), "no database", "--dir")
    assert not any(tmp_path.iterdir())


def test_the_study_must_be_named_when_there_are_several(refused):
    with closing(Storage("sqlite:///runs/studies.db")) as storage:
        for name in ("alpha", "beta"):
            optuna.create_study(study_name=name, storage=storage)
    refused(["best"], "'alpha', 'beta'", "--study")
    refused(["best", "--study", "alpah"], "Did you mean 'alpha'?")
