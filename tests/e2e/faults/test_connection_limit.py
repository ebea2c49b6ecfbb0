from contextlib import closing

import pytest
import servers
from objectives import PLAIN
from roles import new_role
from yard import Yard, wait_until

RUN = ("run", "tune.py", "--direction=minimize", "--pruner=none")


@pytest.fixture(params=[kind for kind in servers.SERVER_KINDS if kind != "pgbouncer"])
def limited(request, server, tmp_path):
    url = server(request.param).new_database()
    with closing(Yard(tmp_path, url)) as yard:
        yard.write("tune.py", PLAIN)
        yield lambda count: (yard, {"TRIALYARD_STORAGE": new_role(url, "ALL", count)})


def test_the_workers_that_fit_finish_the_study(limited):
    yard, env = limited(3)
    yard.hold("0-2"), yard.hold("1-2")
    run = yard.start(*RUN, "--workers=4", "--trials=6", env=env)
    wait_until(lambda: "is waiting for a connection" in run.err or run.poll() is not None)
    yard.release("0-2"), yard.release("1-2")
    assert "fewer --workers" in run.finish().err and "Traceback" not in run.err
    assert "6 trials" in run.out
    assert [trial.state.name for trial in yard.trials()] == ["COMPLETE"] * 6


def test_if_none_fits_it_ends_and_says_why(limited):
    yard, env = limited(1)
    constants = {"trialyard.hpo.runner.pool.CONNECTION_SECONDS": 1}
    refused = yard(*RUN, "--trials=2", env=env, constants=constants, code=1)
    assert "Error: No worker could connect" in refused.err
    assert yard.trials() == []
