"""A bad trial costs only itself."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from objectives import HOLD
from optuna.trial import TrialState
from yard import COMMAND

from trialyard.hpo.runner.process import OomKillCounter

RUN = ("run", "tune.py", "--direction", "minimize")


def script(fault, preamble=""):
    """Trial 1 has the fault. Each value is its worker's pid."""
    return f"""
import ctypes, os, sys, time
{preamble}
def objective(trial):
    trial.suggest_float("x", 0, 1)
    if trial.number == 1:
        {fault}
    return os.getpid()
"""


FAULTS = [
    # Each with its outcome, its reason, and whether its worker is replaced.
    ("raise ValueError('bad\\nnews')", "error", "ValueError: bad news", False),
    ("sys.exit(3)", "error", "sys.exit(3)", False),
    ("raise KeyboardInterrupt", "error", "KeyboardInterrupt", False),
    ("open('/dev/full', 'wb', 0).write(b'x')", "error", "No space left", False),
    ("ctypes.string_at(0)", "crashed", "SIGSEGV", True),
    ("bytearray(1 << 60)", "oom", "MemoryError", True),
    ("torch.empty(1 << 50)", "oom", "allocate", True),
    ("raise torch.OutOfMemoryError('CUDA out of memory')", "oom", "CUDA", True),
    ("raise RuntimeError('CUDA error: device-side assert triggered')", "error", "CUDA", True),
    ("return None", "error", "returned None", False),
    ("return 1, 2", "error", "2 value", False),
    ("return 'a'", "error", "Return a num", False),
]


def test_each_fault_has_its_outcome_its_reason_and_a_traceback(yard):
    """Every second trial has a fault. The others' values are their workers' pids."""
    lines = [f"    if trial.number == {2 * i + 1}: {fault[0]}" for i, fault in enumerate(FAULTS)]
    head = [
        "import ctypes, os, sys, torch",
        "def objective(trial):",
        "    trial.suggest_int('x', 0, 9)",
    ]
    yard.write("tune.py", "\n".join([*head, *lines, "    return os.getpid()"]))
    yard(*RUN, "--trials", len(FAULTS) + 1)
    trials = yard.trials()
    for index, (fault, outcome, reason, replaced) in enumerate(FAULTS):
        before, bad, after = trials[2 * index : 2 * index + 3]
        assert (bad.state, bad.user_attrs["yard:outcome"]) == (TrialState.FAIL, outcome), fault
        assert reason in bad.user_attrs["yard:error"], fault
        log = (yard.folder(bad) / "output.log").read_text()
        assert fault.startswith("return") or f'tune.py", line {index + 4}' in log, fault
        assert (before.value != after.value) == replaced, fault


def test_a_hang_that_holds_the_interpreter_lock_ends_at_the_trial_timeout(yard):
    yard.write("tune.py", script("ctypes.PyDLL(None).sleep(1000)"))
    yard(*RUN, "--trials", 2, "--trial-timeout", 2, "--lease-timeout", 1)
    trials = yard.trials()
    assert [t.user_attrs["yard:outcome"] for t in trials] == ["finished", "timeout", "finished"]
    log = yard("logs", 1).out
    assert 'tune.py", line 7' in log
    assert "attempt 2" not in log  # It kept its lease all along.


def test_nan_is_divergence_and_is_pruned_whatever_was_reported(yard):
    yard.write(
        "tune.py",
        """
        def objective(trial):
            for step, value in enumerate([3.0, 2.0, 2.5][: 3 * trial.number]):
                trial.report(value, step)
            return float("nan")
        """,
    )
    yard(*RUN, "--trials", 2)
    ends = [(t.state, t.value, t.user_attrs["yard:outcome"]) for t in yard.trials()]
    assert ends == [(TrialState.PRUNED, None, "diverged"), (TrialState.PRUNED, 2.5, "diverged")]


def test_deaths_with_a_new_epoch_between_are_forgiven(yard):
    yard.write(
        "tune.py",
        """
        import os, pathlib

        def objective(trial):
            lives = len(list(pathlib.Path().glob("life-*"))) + 1
            pathlib.Path(f"life-{lives}").touch()
            for epoch in range(lives):
                trial.report(lives, epoch)
            return 0.0 if lives == 5 else os._exit(0)
        """,
    )
    yard(*RUN, "--trials", 1)
    (trial,) = yard.trials()
    assert (trial.value, trial.intermediate_values) == (0.0, dict.fromkeys(range(5), 5.0))


def test_a_broken_study_stops_shows_its_traceback_once_and_can_be_retried(yard):
    source = "def objective(trial):\n    return trial.suggest_float('x', 0, 1) / {}\n"
    yard.write("tune.py", source.format(0))
    done = yard(*RUN, "--trials", 3, code=1)
    assert done.err.count("Traceback") == 1
    assert [line for line in done.err.splitlines() if "  File " in line] == [
        f'  File "{yard.dir}/tune.py", line 2, in objective'
    ]
    assert [trial.state for trial in yard.trials()] == [TrialState.FAIL] * 10
    yard(*RUN, "--max-failures", 2, code=1)
    assert "Trial 7 is queued again as trial 13" in yard("retry", 4, 7).out
    yard.write("tune.py", source.format(1))
    yard(*RUN)
    trials = yard.trials()
    assert [t.value for t in trials[12:14]] == [trials[n].params["x"] for n in (4, 7)]
    assert "has not failed" in yard("retry", 3, 12, code=2).err
    assert len(yard.trials()) == 15


def test_a_sampler_that_raises_fails_its_trial(yard):
    yard.write(
        "tune.py",
        script("pass")
        + """
import optuna
class Broken(optuna.samplers.RandomSampler):
    def before_trial(self, study, trial):
        assert trial.number != 1, "no such luck"
""",
    )
    yard(*RUN, "--trials", 2, "--sampler", "tune.py:Broken")
    errors = [trial.user_attrs.get("yard:error") for trial in yard.trials()]
    assert errors == [None, "AssertionError: no such luck", None]


def test_isolate_gives_each_trial_its_own_process(yard):
    yard.write("tune.py", script("pass"))
    yard(*RUN, "--trials", 3, "--isolate")
    assert len({trial.value for trial in yard.trials()}) == 3


def test_a_leak_of_200_mb_a_trial_does_not_grow_a_worker_much_past_a_gibibyte(yard):
    yard.write(
        "tune.py",
        """
        import ctypes, psutil

        def objective(trial):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(b"x" * 200_000_000))
            trial.set_user_attr("pid", psutil.Process().pid)
            return psutil.Process().memory_info().rss
        """,
    )
    yard(*RUN, "--trials", 14)
    sizes = [trial.value for trial in yard.trials()]
    assert len(sizes) == 14
    assert max(sizes) - sizes[0] < 2**30 + 250e6
    assert len({trial.user_attrs["pid"] for trial in yard.trials()}) <= 3


def test_a_pool_inside_a_trial_can_be_terminated(yard):
    fault = (
        "with multiprocessing.Pool(2) as pool: pool.map_async(time.sleep, [1000, 1000]).wait(0.2)"
    )
    yard.write("tune.py", script(fault, "import multiprocessing"))
    yard(*RUN, "--trials", 2)
    assert [trial.state for trial in yard.trials()] == [TrialState.COMPLETE] * 2


def test_only_a_sigkill_that_the_kernel_counted_is_put_down_to_memory(tmp_path):
    counter = tmp_path / "memory.events"
    counter.write_text("oom 4\noom_kill 4\n")
    kills = OomKillCounter(counter)
    assert not kills.explains(-signal.SIGKILL)
    counter.write_text("oom 5\noom_kill 5\n")
    answers = [kills.explains(-n) for n in (signal.SIGSEGV, signal.SIGKILL, signal.SIGKILL)]
    assert answers == [False, True, False]


@pytest.fixture
def small_cgroup():
    root = Path("/sys/fs/cgroup")
    old = (root / "memory/memory.limit_in_bytes").exists()
    group = (root / "memory" if old else root) / f"trialyard-test-{os.getpid()}"
    try:
        group.mkdir()
        (group / ("memory.limit_in_bytes" if old else "memory.max")).write_text("600M")
    except OSError:
        if group.exists():
            group.rmdir()
        pytest.skip("this user cannot make a memory control group")
    yield group
    group.rmdir()


def test_the_kernels_kill_for_memory_is_an_oom(small_cgroup, yard):
    yard.write("tune.py", script("hoard = [b'x' * 10**8 for _ in range(40)]"))
    enter = ["sh", "-c", 'echo $$ > "$0"/cgroup.procs && exec "$@"', str(small_cgroup), *COMMAND]
    yard(*RUN, "--trials", 2, program=enter)
    assert [t.user_attrs["yard:outcome"] for t in yard.trials()] == ["finished", "oom", "finished"]


def test_a_trial_that_the_kernel_kills_once_is_not_lost(small_cgroup, yard):
    once = "os.path.exists('once') or [os.mkdir('once'), *(b'x' * 10**8 for _ in range(40))]"
    yard.write("tune.py", script(once))
    enter = ["sh", "-c", 'echo $$ > "$0"/cgroup.procs && exec "$@"', str(small_cgroup), *COMMAND]
    ran = yard(*RUN, "--trials", 2, program=enter)
    assert [t.user_attrs["yard:outcome"] for t in yard.trials()] == ["finished", "finished"]
    assert "as memory ran out" in ran.err + ran.out


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "none", disk]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this user cannot mount a small file system")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_checkpoint_that_fills_the_disk_costs_only_its_trial(small_disk, yard):
    yard.write(
        "tune.py",
        HOLD
        + """
import torch, trialyard

def objective(trial):
    model = torch.nn.Linear(2000 if trial.number == 1 else 2, 1000)
    with trialyard.observe(trial, epochs=2, checkpoint={"model": model}) as run:
        for epoch in run.epochs():
            run.report(1 / epoch)
    return run.best
""",
    )
    (yard.dir / "runs").symlink_to(small_disk)
    yard(*RUN, "--trials", 2)
    trials = yard.trials()
    assert [t.user_attrs["yard:outcome"] for t in trials] == ["finished", "error", "finished"]
    assert "No space left" in trials[1].user_attrs["yard:error"]


def test_a_worker_with_a_live_executor_can_be_replaced(yard):
    preamble = "import concurrent.futures as c; pool = c.ProcessPoolExecutor(1)"
    yard.write("tune.py", script("pool.submit(abs, 1).result()", preamble))
    yard(*RUN, "--trials", 3, "--isolate")
    assert [trial.state for trial in yard.trials()] == [TrialState.COMPLETE] * 3


def test_a_write_that_the_database_cannot_take_fails_only_its_trial(yard):
    yard.write("tune.py", script("trial.set_user_attr('caf\\udce9', 1); trial.report(1, 1)"))
    yard(*RUN, "--trials", 2)
    assert [trial.state.name for trial in yard.trials()] == ["COMPLETE", "FAIL", "COMPLETE"]
    assert "refused" in yard.trials()[1].user_attrs["yard:error"]


def test_a_trial_of_short_epochs_outlives_crashes_while_it_makes_progress(yard):
    """Checkpoints that only waited in memory would let it begin again each time."""
    yard.write(
        "tune.py",
        """
import os, signal, trialyard

def objective(trial):
    total = 0
    with trialyard.observe(trial, epochs=7) as run:
        for epoch in run.epochs():
            with open(f"epochs-of-{os.getpid()}", "a") as file:
                if file.tell() == 2:
                    os.kill(os.getpid(), signal.SIGKILL)
                file.write(".")
            total += epoch
            run.report(total)
    return total
""",
    )
    yard(*RUN, "--trials", 1)
    (trial,) = yard.trials()
    assert trial.value == sum(range(1, 8))
    assert len(list(yard.dir.glob("epochs-of-*"))) == 5
