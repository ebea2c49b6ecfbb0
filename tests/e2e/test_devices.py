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
        (["--gpus=2,0", "--workers=4"], None, ["0", "0", "2", "2"], ["gpu0", "gpu2"]),
        (["--gpus=none"], None, [""], ["cpu"]),
        ([], f"7,{uuid_of(9)}", ["7", uuid_of(9)], ["gpu7", "GPU-00000009"]),
    ],
    ids=["one each", "shared", "none", "inherited"],
)
def test_each_worker_sees_its_own_gpu(yard, flags, inherited, seen, shown):
    yard.write("train.py", SCRIPT)
    env = nvml_environment("ggg") | {VISIBLE: inherited, "SLURM_JOB_ID": None}
    run = yard.start(*RUN, f"--trials={len(seen)}", *flags, env=env)
    wait_until(lambda: len(list(yard.dir.glob("began-*"))) == len(seen) or run.poll() is not None)
    wait_until(lambda: len(yard.json("status")["workers"]) == len(seen), "every worker", 60)
    assert set(shown) <= set(yard("status").out.split())
    (yard.dir / "go").touch()
    run.finish()
    assert sorted(trial.user_attrs["sees"] for trial in yard.trials()) == seen


def test_a_gpu_that_is_not_there_is_refused_before_a_study_is_made(yard):
    yard.write("train.py", SCRIPT)
    env = nvml_environment("g") | {VISIBLE: None}
    assert "no GPU 1" in yard(*RUN, "--trials=1", "--gpus=1", env=env, code=2).err
    assert yard.trials() == []
