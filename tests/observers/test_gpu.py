import json
import os
import subprocess
import sys
import threading

import pytest
import torch
from nvml_stand_in import nvml_environment, uuid_of

from trialyard.observers.gpu import GpuMonitor

# NVML is the stand-in behind the real pynvml. torch's side is made up, since it needs CUDA.
WATCH = """
import ctypes, json, sys, time, types
from trialyard.observers.gpu import GpuMonitor

MIB, polls = 2**20, []
def memory_stats(index):
    polls.append(index)
    return {"allocated_bytes.all.current": 30 * MIB, "reserved_bytes.all.current": 120 * MIB,
            "reserved_bytes.all.peak": peak * MIB}
def reset_peak_memory_stats(index):
    global peak
    peak = reserved
def empty_cache():
    global reserved
    reserved = 200
peak = reserved = 9000
sys.modules["torch"] = types.SimpleNamespace(cuda=types.SimpleNamespace(
    current_device=lambda: 0, memory_stats=memory_stats,
    reset_peak_memory_stats=reset_peak_memory_stats, empty_cache=empty_cache,
    get_device_properties=lambda index: types.SimpleNamespace(uuid=sys.argv[1])))

monitor = GpuMonitor("cuda", poll_seconds=0.001)
monitor.start()
while len(polls) < 30:
    time.sleep(0.001)
seen = {"latest": monitor.latest(), "epoch": monitor.epoch_readings()}
monitor.stop()
library = ctypes.CDLL("libnvidia-ml.so.1")
for name in ("users", "queries_on_main_thread"):
    seen[name] = ctypes.c_int.in_dll(library, name).value
print(json.dumps(seen))
"""
ALLOCATOR = {
    "allocated_mb": 30,
    "reserved_mb": 120,
    "max_reserved_mb": 200,
    "memory_utilization_pct": 25,
}


def watch(gpus, uuid, **variables):
    environment = os.environ | nvml_environment(gpus) | variables
    command = [sys.executable, "-c", WATCH, uuid.partition("-")[2]]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def test_nvml_is_matched_by_uuid_and_averaged_off_the_training_thread():
    seen = watch("ggg", uuid_of(2))  # CUDA's device 0 is NVML's device 2.
    assert seen["latest"]["sm_utilization_pct"] in (40, 60)
    assert seen["epoch"] == ALLOCATOR | {
        "sm_utilization_pct": pytest.approx(50, abs=1),
        "memory_bandwidth_utilization_pct": 7,
    }
    assert (seen["queries_on_main_thread"], seen["users"]) == (0, 0)


@pytest.mark.parametrize(
    ("gpus", "uuid", "init_error"),
    [
        ("g", uuid_of(0), "9"),
        ("u", uuid_of(0), "0"),
        ("x", uuid_of(0), "0"),
        ("m", uuid_of(0, 1), "0"),
    ],
    ids=["no driver", "unsupported", "denied", "MIG"],
)
def test_a_reading_that_cannot_be_had_is_absent(gpus, uuid, init_error):
    seen = watch(gpus, uuid, STAND_IN_INIT=init_error)
    assert seen["latest"] == seen["epoch"] == ALLOCATOR
    assert seen["users"] == 0


@pytest.mark.parametrize("device", [torch.device("cpu"), "cuda:99"])
def test_without_the_gpu_it_reads_nothing_and_starts_no_thread(device):
    threads = set(threading.enumerate())
    monitor = GpuMonitor(device)
    monitor.start()
    assert set(threading.enumerate()) <= threads
    assert monitor.latest() == monitor.epoch_readings() == {}
    monitor.stop()
