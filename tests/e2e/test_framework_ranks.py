"""Lightning and Transformers on two ranks, with Gloo."""

import pytest
from objectives import story
from optuna.trial import TrialState
from rank_objectives import LIGHTNING, TRANSFORMERS
from yard import is_gone, wait_until

RUN = ("run", "tune.py", "--direction", "minimize", "--seed", 1)
TWO = ("--nproc-per-trial", 2, "--gpus", "none")

CHECK = """
    import tune, trialyard
    best = trialyard.load_best("tune")
    layers = best.load_into(tune.Module()).eval().layers
    loss = tune.mse(layers(tune.X[130:]), tune.Y[130:])
    assert abs(loss - best.value) < 1e-6, (loss, best.value)
"""

frameworks = pytest.mark.parametrize(
    "script", [LIGHTNING, TRANSFORMERS], ids=["lightning", "transformers"]
)


def ledger(yard, rank):
    return yard.ledger(f"ledger-{rank}")


@frameworks
def test_two_ranks_prune_and_pause_a_study_in_the_same_two_processes(yard, script):
    yard.write("tune.py", script)
    assert "Traceback" not in yard(*RUN, *TWO, "--trials", 10, "--pause").err
    trials = yard.trials()
    assert {trial.state for trial in trials} == {TrialState.COMPLETE, TrialState.PRUNED}
    assert len(trials) == 10 and any("yard:paused_at" in trial.system_attrs for trial in trials)
    for rank in (0, 1):
        assert len(ledger(yard, rank)) == sum(4 * len(t.intermediate_values) for t in trials)
        assert len({pid for _, pid in ledger(yard, rank)}) == 1
    yard.python(yard.write("check.py", CHECK))


@frameworks
def test_a_kill_and_a_sigterm_change_no_curve(yard, script):
    yard.write("tune.py", script)
    yard(*RUN, *TWO, "--trials", 1, "--study", "calm")
    yard.hold("1-6")
    yard.hold("0-12")
    run = yard.start(*RUN, *TWO, "--trials", 1, "--grace", 100)
    yard.held("1-6").kill()
    yard.release("1-6")
    yard.held("0-12")
    seen = run.descendants()
    run.terminate()
    wait_until(lambda: "Stopping" in run.err)
    yard.release("0-12")
    run.finish(143)
    wait_until(lambda: all(map(is_gone, seen)))
    before = ledger(yard, 0)
    yard(*RUN, *TWO)
    after = [step for step, _ in ledger(yard, 0)[len(before) :]]
    assert after == list(range(before[-1][0] + 1, 24))
    assert story(yard.trials("tune")) == story(yard.trials("calm"))


@frameworks
def test_a_checkpoint_of_one_process_resumes_on_two(yard, script):
    yard.write("tune.py", script)
    yard.hold("0-9")
    run = yard.start(*RUN, "--trials", 1, "--grace", 100, "--gpus", "none")
    yard.held("0-9")
    run.terminate()
    wait_until(lambda: "Stopping" in run.err)
    yard.release("0-9")
    run.finish(143)
    done = len(ledger(yard, 0))
    assert "not exact" in yard(*RUN, *TWO).err
    assert [step for step, _ in ledger(yard, 1)] == list(range(done, 24))
