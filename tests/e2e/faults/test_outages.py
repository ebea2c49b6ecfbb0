"""While the database is away, training goes on; when it is back, nothing is missing or doubled."""

import shutil
import signal
from contextlib import ExitStack, closing

import pytest
import servers
from objectives import PLAIN
from optuna.trial import TrialState
from proxy import Proxy
from yard import Yard, wait_until

RUN = ("run", "tune.py", "--direction", "minimize")


def assert_whole_and_trained_once(yard, count):
    trials = yard.trials()
    assert [trial.state for trial in trials] == [TrialState.COMPLETE] * count
    for trial in trials:
        assert trial.intermediate_values == {e: trial.value + 1 / e for e in range(1, 5)}
    assert sorted(yard.ledger()) == [(n, e) for n in range(count) for e in range(1, 5)]


@pytest.fixture(params=["locked sqlite", "crashed postgres", "crashed mariadb", "silent postgres"])
def troubled(request, tmp_path, server):
    """A yard, and a context manager within which its database is away."""
    trouble, kind = request.param.split()
    with ExitStack() as stack:
        url, outage = None, lambda: servers.locked(yard.dir / "runs/studies.db")
        if trouble == "crashed":
            own = stack.enter_context(servers.server_of(kind))
            url, outage = own.url, own.crashed
        elif trouble == "silent":
            proxy = stack.enter_context(closing(Proxy(server(kind).new_database())))
            url, outage = proxy.url, proxy.silenced
        yard = stack.enter_context(closing(Yard(tmp_path, url)))
        yield yard, outage


def test_training_goes_on_and_nobody_takes_a_healthy_trial_afterwards(troubled):
    yard, outage = troubled
    yard.write("tune.py", PLAIN)
    for point in ("0-2", "1-1", "1-4"):
        yard.hold(point)
    runners = []
    for point in ("0-2", "1-1"):
        runners.append(yard.start(*RUN, "--trials", 3, "--lease-timeout", 2))
        yard.held(point)
    with outage():
        yard.release("0-2"), yard.release("1-1")
        yard.held("1-4")
        wait_until(lambda: (0, 4) in yard.ledger())
        wait_until(lambda: all("database" in runner.err for runner in runners))
        # Long enough for both leases to have run out.
        with pytest.raises(AssertionError):
            wait_until(lambda: any(runner.poll() is not None for runner in runners), seconds=2.5)
    wait_until(lambda: yard.json("status")["counts"]["complete"] == 2)
    yard.release("1-4")
    for runner in runners:
        assert "Traceback" not in runner.finish().err
    assert_whole_and_trained_once(yard, 3)


@pytest.mark.parametrize("troubled", ["locked sqlite", "silent postgres"], indirect=True)
def test_a_signal_during_an_outage_still_ends_the_run(troubled):
    yard, outage = troubled
    yard.write("tune.py", PLAIN)
    yard.hold("0-2")
    run = yard.start(*RUN, "--trials", 1)
    yard.held("0-2")
    with outage():
        run.send_signal(signal.SIGTERM)
        run.finish(143)
    yard.release("0-2")
    yard("run", "tune.py")
    assert [len(trial.intermediate_values) for trial in yard.trials()] == [4]


@pytest.mark.parametrize("kind", servers.SERVER_KINDS)
def test_commits_whose_answers_are_lost_take_effect_once(tmp_path, server, kind):
    with (
        closing(Proxy(server(kind).new_database())) as proxy,
        closing(Yard(tmp_path, proxy.url)) as yard,
    ):
        yard.write("tune.py", PLAIN)
        yard.hold("0-1")
        run = yard.start(*RUN, "--trials", 4, "--workers", 2)
        yard.held("0-1")
        proxy.lose_every = 3
        yard.release("0-1")
        run.finish()
        assert proxy.lost >= 4
        proxy.lose_every = 0
        assert_whole_and_trained_once(yard, 4)


def test_waiting_for_the_database_does_not_count_toward_the_trial_timeout(yard):
    yard.write("tune.py", PLAIN.replace("    x = ", "    hold('draw')\n    x = ", 1))
    yard.hold("draw")
    run = yard.start(*RUN, "--trials", 1, "--trial-timeout", 3)
    yard.held("draw")
    with servers.locked(yard.dir / "runs/studies.db"):
        yard.release("draw")
        with pytest.raises(AssertionError):
            wait_until(lambda: run.poll() is not None, seconds=4)
    run.finish()
    assert_whole_and_trained_once(yard, 1)


def test_a_trial_enqueued_by_an_objective_is_queued_once_through_lost_answers(tmp_path, server):
    with (
        closing(Proxy(server("postgres").new_database())) as proxy,
        closing(Yard(tmp_path, proxy.url)) as yard,
    ):
        more = "    for n in range(6): trial.study.enqueue_trial({'x': n / 10})\n    return x"
        after = "import optuna\noptuna.create_study().optimize(objective, 1)\nprint('after')"
        yard.write("tune.py", PLAIN.replace("    return x", more) + after)
        yard.hold("0-4")
        run = yard.start("run", "tune.py")
        yard.held("0-4")
        proxy.lose_every = 2
        yard.release("0-4")
        assert run.finish().out == "after\n"
        assert proxy.lost >= 3
        proxy.lose_every = 0
        assert len(yard.trials()) == 7


def test_a_study_whose_database_file_was_removed_stops_and_says_so(yard):
    yard.write("tune.py", PLAIN)
    yard.hold("0-2")
    run = yard.start("run", "tune.py", "--direction", "minimize", "--trials", 20)
    yard.held("0-2")
    shutil.rmtree(yard.dir / "runs")
    yard.release("0-2")
    assert "studies.db was deleted" in run.finish(1).err
    assert ({number for number, _ in yard.ledger()}, "Traceback" in run.err) == ({0}, False)
