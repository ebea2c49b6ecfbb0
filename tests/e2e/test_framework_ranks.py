"""Lightning and Transformers on two ranks, with Gloo."""

import runpy

import pytest
from objectives import story
from optuna.trial import TrialState
from rank_objectives import LIGHTNING, LIGHTNING_LOGS, LIGHTNING_SAMPLES, LORA, TRANSFORMERS
from yard import is_gone, wait_until

import trialyard

RUN = ("run", "tune.py", "--direction", "minimize", "--seed", 1)
TWO = ("--nproc-per-trial", 2, "--gpus", "none")

frameworks = pytest.mark.parametrize(
    "script", [LIGHTNING, TRANSFORMERS], ids=["lightning", "transformers"]
)


def ledger(yard, rank):
    return yard.ledger(f"ledger-{rank}")


@frameworks
def test_two_ranks_prune_and_pause_and_signals_change_no_curve(yard, script):
    path = yard.write("tune.py", script)
    assert "Traceback" not in yard(*RUN, *TWO, "--trials", 10, "--pause", "--study", "calm").err
    trials = yard.trials()
    assert {trial.state for trial in trials} == {TrialState.COMPLETE, TrialState.PRUNED}
    assert len(trials) == 10 and any("yard:paused_at" in trial.system_attrs for trial in trials)
    for rank in (0, 1):
        assert len(ledger(yard, rank)) == sum(4 * len(t.intermediate_values) for t in trials)
        assert len({pid for _, pid in ledger(yard, rank)}) == 1
    tune, best = runpy.run_path(str(path)), trialyard.load_best("calm", dir=yard.dir / "runs")
    layers = best.load_into(tune["Module"]()).eval().layers
    loss = tune["mse"](layers(tune["X"][130:]), tune["Y"][130:])
    assert loss.item() == pytest.approx(best.value, abs=1e-6)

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
    assert story(yard.trials("tune")) == story(trials[:1])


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


def test_lightnings_value_is_that_of_all_ranks_or_is_refused(yard):
    yard.write("tune.py", LIGHTNING_LOGS)
    assert "differs between the ranks" in yard(*RUN, *TWO, "--trials", 9, code=2).err
    assert [trial.value for trial in yard.trials()] == [2.5, 5, 3, 2.5, None]


def test_lightning_validates_each_sample_once_and_gives_the_value_of_one_process(yard):
    """The samples are the numbers from 0 to 36. In batches of 9, one rank would have one fewer."""
    yard.write("tune.py", LIGHTNING_SAMPLES)
    yard(*RUN, *TWO, "--trials", 8, "--pruner", "none")
    expected = [18, 18, 18, sum(range(38)), 18, 18, 36, 36]
    assert [trial.value for trial in yard.trials()] == pytest.approx(expected)


def test_a_lora_fine_tune_resumes_without_its_base_model_and_its_winner_scores_its_value(yard):
    tune = runpy.run_path(str(yard.write("tune.py", LORA)))
    tune["save_base"](yard.dir / "base")
    yard.hold("1-5")
    run = yard.start(*RUN, *TWO, "--trials", 1, "--grace", 100)
    yard.held("1-5")
    run.terminate()
    wait_until(lambda: "Stopping" in run.err)
    yard.release("1-5")
    run.finish(143)
    assert "Warning" not in yard(*RUN, *TWO).err
    assert len(ledger(yard, 0)) == 12

    best = trialyard.load_best(dir=yard.dir / "runs")
    assert all("lora_" in name or "modules_to_save" in name for name in best.weights["model"])
    model = best.load_into(tune["make_model"](yard.dir / "base")).eval()
    assert model(**tune["EVERYTHING"]).loss.item() == pytest.approx(best.value, abs=1e-6)
