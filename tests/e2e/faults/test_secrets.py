"""Secrets reach no table, no argument list, no output, and no file that another user can read."""

import os
import pickle
import re
from contextlib import closing

import pytest
import servers
from objectives import HOLD, QUICK
from sqlalchemy import make_url
from yard import Yard, wait_until

from trialyard.storage.sql.url import unseal

RUN = ("run", "tune.py", "--direction", "minimize")
PASSWORD = "FAKE9db-word"
ARGUMENTS = [
    *("--user", "FAKE_under_a_harmless_name", "--data=https://store.invalid/d?sig=FAKE_signature"),
    *("--api-key", "FAKE_under_a_secret_name", "--model", "hf_FAKE0123456789"),
]
COMMANDS = """
list, status, stop, best --json, best --out winner, export --format json, report
confirm --top 2 --seeds 2, replay 0, retry 1, enqueue x=0.5
"""
# It repeats all but the first secret, which nothing marks as one.
SCRIPT = (
    HOLD
    + """
import sys
KEY = "FAKE_in_the_source"

def objective(trial):
    x = trial.suggest_float("x", 0, 1)
    told = f"{sys.argv[3:]} {os.environ.get('URL')} {trial.storage}"
    print(told)
    hold(trial.number)
    assert trial.number != 1, told
    return x
"""
)


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def leaks(folder):
    """In the files that others can read."""
    found = {}
    for path in folder.iterdir():
        if (
            path.exists()
            and path.stat().st_mode & 0o044
            and path.name not in ("tune.py", "__pycache__")
        ):
            found |= leaks(path) if path.is_dir() else {path: b"FAKE" in path.read_bytes()}
    return {path: True for path, holds in found.items() if holds}


@pytest.mark.parametrize("form", ["user", "query"])
def test_no_command_gives_a_secret_away(tmp_path, server, usual_umask, form):
    url = make_url(server("postgres").new_database())
    url = url.set(password=PASSWORD) if form == "user" else url.set(query={"password": PASSWORD})
    url = url.render_as_string(hide_password=False)
    with closing(Yard(tmp_path, url)) as yard:
        yard.env["URL"] = url
        yard.write("tune.py", SCRIPT)
        yard.hold(2)
        given = ("--storage", url) if form == "query" else ()
        run = yard.start(*RUN, "--trials", 3, *given, "--", *ARGUMENTS)
        yard.held(2)
        assert not any("FAKE" in " ".join(child.cmdline()) for child in run.descendants())
        assert leaks(yard.dir) == {}
        yard("status", "--json")
        yard.release(2)
        run.finish()
        assert "'--api-key', '***'" in yard.trials()[1].user_attrs["yard:error"]
        assert "'--model', '***'" in yard("logs", 1).out
        if form == "user":
            for command in re.split(r"[,\n] *", COMMANDS.strip()):
                yard(*command.split())
            yard("doctor", code=None)
            served = yard.start("dashboard", "--port=0", "--tensorboard-port=0")
            wait_until(lambda: "TensorBoard" in served.out or served.poll() is not None)
        names = servers.execute(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        rows = [servers.execute(url, f"SELECT * FROM {name}") for (name,) in names]
        assert not re.findall("FAKE.*", repr([list(map(tuple, table)) for table in rows]))
        assert leaks(tmp_path) == {}  # With all that the commands have printed.


@pytest.mark.parametrize("given", ["", "storage='sqlite:///own.db'"])
def test_pickles_of_a_study_and_of_its_attributes_keep_the_password_private(
    tmp_path, server, usual_umask, given
):
    script = f"""
        import optuna, pathlib, pickle
        def objective(trial):
            {'trial.set_user_attr("owner", [trial])' * (not given)}
            return trial.suggest_int("n", 0, 0)
        (study := optuna.create_study({given})).optimize(objective, n_trials=1)
        if {bool(given)}:
            pathlib.Path("study.pickle").write_bytes(data := pickle.dumps(study))
            assert pickle.loads(data).best_params == {{"n": 0}}
    """
    url = make_url(server("postgres").new_database()).set(password=PASSWORD)
    with closing(Yard(tmp_path, url.render_as_string(hide_password=False))) as yard:
        yard.write("tune.py", script)
        yard("run", "tune.py")
        assert list(yard.dir.rglob("*.pickle")) and leaks(tmp_path) == {}


def test_a_pickled_trial_has_the_password_only_for_its_workers_processes(
    tmp_path, server, usual_umask, monkeypatch
):
    script = """
        import pathlib, pickle, subprocess, sys
        READ = (
            "import pickle; storage = pickle.load(open('trial.pickle', 'rb')).storage;"
            "print(len(storage._database.url.password or ''))"
        )
        def objective(trial):
            pathlib.Path("trial.pickle").write_bytes(pickle.dumps(trial))
            return int(subprocess.check_output([sys.executable, "-c", READ]))
    """
    url = make_url(server("postgres").new_database()).set(password=PASSWORD)
    with closing(Yard(tmp_path, url.render_as_string(hide_password=False))) as yard:
        yard.write("tune.py", script)
        yard("run", "tune.py", "--direction", "minimize", "--trials", 1)
        assert [trial.value for trial in yard.trials()] == [len(PASSWORD)]
        assert leaks(tmp_path) == {}
    monkeypatch.delenv("_TRIALYARD_SEAL", raising=False)  # This process has started the command.
    copy = pickle.loads((yard.dir / "trial.pickle").read_bytes())
    assert copy.number == 0 and unseal(*copy.storage._sealed).password is None


def test_a_url_in_the_wrong_place_or_form_is_not_repeated(yard):
    yard.write("tune.py", QUICK)
    for password in ("hunter2", "ab@cd?hunter2=x"):
        url = f"postgresql://me:{password}@127.0.0.1:{servers.free_port()}/db"
        for flag in ((), ("--storage",)):
            assert "hunter2" not in yard(*RUN, *flag, url, code=2).err
