from collections import Counter

import pytest
from nvml_stand_in import nvml_environment, uuid_of
from yard import wait_until

VISIBLE = "CUDA_VISIBLE_DEVICES"
# Each trial waits for a `go`, so that every worker takes exactly one.
SCRIPT = """
    import os, time

    def objective(trial):
        trial.set_user_attr("sees", os.environ.get("CUDA_VISIBLE_DEVICES"))
        open(f"began-{trial.number}", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.02)
        return trial.suggest_float("x", 0, 1)
"""
RUN = ("run", "train.py", "--direction=minimize")


@pytest.mark.parametrize(
    ("flags", "inherited", "seen", "shown"),
    [
        ([], None, ["0", "1", "2"], ["gpu0", "gpu1", "gpu2"]),
        (["--workers=3"], f"7,{uuid_of(9)}", ["7", "7", uuid_of(9)], ["gpu7", "GPU-00000009"]),
    ],
    ids=["one each", "inherited and shared"],
)
def test_each_worker_sees_its_own_gpu(yard, flags, inherited, seen, shown):
    yard.write("train.py", SCRIPT)
    env = {"SLURM_JOB_ID": None, VISIBLE: inherited} | (
        {} if inherited else nvml_environment("ggg")
    )
    run = yard.start(*RUN, f"--trials={len(seen)}", *flags, env=env)
    wait_until(lambda: len(list(yard.dir.glob("began-*"))) == len(seen) or run.poll() is not None)
    wait_until(lambda: len(yard.json("status")["workers"]) == len(seen), "every worker", 60)
    assert set(shown) <= set(yard("status").out.split())
    (yard.dir / "go").touch()
    run.finish()
    assert sorted(trial.user_attrs["sees"] for trial in yard.trials()) == seen


def test_a_gpu_that_is_not_there_is_refused_before_a_study_is_made(yard):
    yard.write("train.py", SCRIPT)
    env = {VISIBLE: "0"}
    assert "no GPU 1" in yard(*RUN, "--trials=1", "--gpus=1", env=env, code=2).err
    assert yard.trials() == []


FIT = """
    def objective(trial):
        import torch, trialyard
        model, data = torch.nn.Linear(2, 1), [(torch.ones(4, 2), torch.ones(4, 1))]
        optimizer, loss = torch.optim.SGD(model.parameters()), torch.nn.functional.mse_loss
        return trialyard.fit(trial, model, optimizer, train=data, val=data, loss=loss, epochs=1)
"""
PLAIN_LOOP = """
    import optuna, torch

    def objective(trial):
        try:
            if trial.number:  # The first trial does not train with torch.
                torch.optim.SGD([torch.ones(1)]).step()
        except Exception:
            raise optuna.TrialPruned
        return 0
"""


@pytest.mark.parametrize(
    ("script", "before"), [(FIT, []), (PLAIN_LOOP, ["COMPLETE"])], ids=["fit", "own"]
)
def test_a_gpu_that_torch_cannot_use_ends_the_run_before_anything_trains(yard, script, before):
    yard.write("train.py", script)
    refused = yard(*RUN, "--trials=3", "--no-progress", env={VISIBLE: "97"}, code=2)
    assert "CUDA" in refused.err and "--gpus none" in refused.err
    assert "Traceback" not in refused.err
    assert [trial.state.name for trial in yard.trials()] == [*before, "FAIL"]


def test_a_worker_is_replaced_after_a_cuda_error_that_became_a_pruning(yard):
    script = """
        import optuna, os

        def objective(trial):
            trial.set_user_attr("process", os.getpid())
            raise optuna.TrialPruned from RuntimeError("CUDA error: device-side assert triggered")
    """
    yard.write("train.py", script)
    yard(*RUN, "--trials=2", "--gpus=none")
    assert len({trial.user_attrs["process"] for trial in yard.trials()}) == 2


FAILING = """
    import os, time

    def objective(trial):
        x, gpu = trial.suggest_float("x", 0, 1), os.environ["CUDA_VISIBLE_DEVICES"]
        trial.set_user_attr("gpu", gpu)
        if gpu in os.environ["BROKEN"]:
            raise RuntimeError("uncorrectable ECC error encountered")
        while not os.path.exists("go"):
            time.sleep(0.02)
        return x
"""


def test_a_gpu_that_fails_every_trial_is_taken_out_of_use(yard):
    yard.write("train.py", FAILING)
    run = yard.start(*RUN, "--trials=5", "--max-failures=4", env={VISIBLE: "0,1", "BROKEN": "0"})
    wait_until(lambda: "failed on gpu0, so it is taken out" in run.err or run.poll() is not None)
    (yard.dir / "go").touch()
    run.finish()
    ended = Counter((trial.user_attrs["gpu"], trial.state.name) for trial in yard.trials())
    assert ended == {("0", "FAIL"): 4, ("1", "COMPLETE"): 5}


# The broken GPU waits, so that the other has finished 20 trials when it first fails.
CATCHING = """
    import os, time, optuna

    def objective(trial):
        x, gpu = trial.suggest_float("x", 0, 1), os.environ["CUDA_VISIBLE_DEVICES"]
        trial.set_user_attr("gpu", gpu)
        open(f"began-{trial.number}", "w").close()
        while gpu == "0" and not os.path.exists("began-21"):
            time.sleep(0.02)
        while gpu == "1" and trial.number > 20 and not os.path.exists("go"):
            time.sleep(0.02)
        if gpu == "0":
            raise RuntimeError("uncorrectable ECC error encountered")
        return x

    optuna.create_study().optimize(objective, n_trials=30, catch=(RuntimeError,))
"""


def test_a_gpu_whose_errors_the_script_catches_is_taken_out_of_use(yard):
    yard.write("train.py", CATCHING)
    run = yard.start("run", "train.py", "--gpus=0,1", env={VISIBLE: "0,1"})
    wait_until(lambda: "failed on gpu0, so it is taken out" in run.err or run.poll() is not None)
    (yard.dir / "go").touch()
    run.finish()
    ended = Counter((trial.user_attrs["gpu"], trial.state.name) for trial in yard.trials())
    assert ended.keys() == {("0", "FAIL"), ("1", "COMPLETE")} and ended["0", "FAIL"] <= 4


def test_a_script_that_fails_on_every_gpu_still_stops_the_study(yard):
    yard.write("train.py", FAILING)
    env = {VISIBLE: "0,1", "BROKEN": "01"}
    assert "--max-failures" in yard(*RUN, "--trials=5", "--max-failures=4", env=env, code=1).err
    assert len(yard.trials()) in (4, 5)


def test_amd_gpus_are_dealt_out_through_their_own_variables(yard):
    variable = "ROCR_VISIBLE_DEVICES"
    yard.write("train.py", SCRIPT.replace(VISIBLE, variable))
    run = yard.start(
        *RUN, "--trials=2", env=nvml_environment("") | {VISIBLE: None, variable: "2,3"}
    )
    wait_until(lambda: len(list(yard.dir.glob("began-*"))) == 2 or run.poll() is not None)
    (yard.dir / "go").touch()
    run.finish()
    assert sorted(trial.user_attrs["sees"] for trial in yard.trials()) == ["2", "3"]
