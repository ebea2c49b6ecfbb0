import json
import os
import random
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import psutil
import pytest
from nvml_stand_in import nvml_environment, uuid_of

from trialyard.hpo import gpus as devices
from trialyard.hpo.errors import UsageError
from trialyard.hpo.gpus import GpuHealth, choose_gpus, device_name, usable_cpus, worker_environment
from trialyard.hpo.study.config import RunnerConfig

VISIBLE = "CUDA_VISIBLE_DEVICES"
CHOOSE = """
import json, sys
from trialyard.hpo.gpus import choose_gpus
from trialyard.hpo.errors import UsageError

def choose(flag):
    try:
        return choose_gpus(flag)
    except UsageError as error:
        return str(error)

print(json.dumps([choose(flag) for flag in json.loads(sys.argv[1])]))
assert "torch" not in sys.modules
"""


@pytest.fixture(autouse=True)
def bare_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("CUDA_", "HIP_", "ROCR_", "SLURM_", "OMP_")):
            monkeypatch.delenv(name)


def choose_with_nvml(gpus, *flags, **variables):
    environment = os.environ | nvml_environment(gpus) | variables
    command = [sys.executable, "-c", CHOOSE, json.dumps(flags)]
    return json.loads(subprocess.check_output(command, env=environment))


@pytest.mark.slow
def test_gpus_are_chosen_from_those_that_nvml_lists():
    flags = (None, "2, 0", uuid_of(1)[:12], "3", "GPU-0", f"1,{uuid_of(1)}")
    every, two, by_uuid, missing, ambiguous, twice = choose_with_nvml("ggg", *flags)
    assert (every, two, by_uuid) == (["0", "1", "2"], ["2", "0"], ["1"])
    assert "no GPU 3" in missing and "0, 1, 2" in missing
    assert "fits 3 GPUs" in ambiguous
    assert "twice" in twice and "--workers" in twice


@pytest.mark.slow
def test_a_partitioned_gpu_gives_its_instances_and_a_denied_one_nothing():
    assert choose_with_nvml("gmx", None) == [["0", uuid_of(1, 1), uuid_of(1, 2)]]


@pytest.mark.slow
def test_after_a_denied_gpu_nvmls_numbers_are_not_cudas():
    assert choose_with_nvml("gxg", None, "1") == [["0", uuid_of(2)], [uuid_of(2)]]


@pytest.mark.parametrize(
    ("installed", "variables", "ours"),
    [
        ("0123", {"SLURM_GPUS_ON_NODE": "2"}, ["0", "1"]),
        ("0123", {"SLURM_GPUS_ON_NODE": "2", "SLURM_JOB_GPUS": "1,3"}, ["1", "3"]),
        ("0123", {"SLURM_JOB_GPUS": "1,3", "SLURM_STEP_GPUS": "3"}, ["3"]),
        ("01", {"SLURM_GPUS_ON_NODE": "2", "SLURM_JOB_GPUS": "1,3"}, ["0", "1"]),  # In a cgroup.
        ("0123", {}, [""]),
    ],
)
def test_slurm_says_which_gpus_are_ours(monkeypatch, installed, variables, ours):
    monkeypatch.setattr(devices, "_nvidia_gpus", lambda: {i: uuid_of(int(i)) for i in installed})
    for name, value in {"SLURM_JOB_ID": "7", **variables}.items():
        monkeypatch.setenv(name, value)
    assert choose_gpus(None) == ours


@pytest.mark.slow
def test_without_a_driver_there_is_no_gpu_and_asking_for_one_is_refused():
    default, asked = choose_with_nvml("gg", None, "0", STAND_IN_INIT="9")
    assert default == []
    assert "driver" in asked and VISIBLE in asked


@pytest.mark.slow
def test_an_inherited_list_is_trusted_over_nvml():
    assert choose_with_nvml("g", None, **{VISIBLE: "5,7"}) == [["5", "7"]]


@pytest.mark.parametrize(
    ("inherited", "tokens"),
    [
        ("3,1", ["3", "1"]),
        ("GPU-8f6a,MIG-GPU-77/1/0", ["GPU-8f6a", "MIG-GPU-77/1/0"]),
        ("0,-1,2", ["0"]),
        ("0,0", []),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
    ],
)
def test_an_inherited_list_is_read_as_cuda_reads_it(monkeypatch, inherited, tokens):
    monkeypatch.setenv(VISIBLE, inherited)
    assert choose_gpus(None) == tokens


def test_the_flag_counts_within_an_inherited_list_and_never_leaves_it(monkeypatch):
    monkeypatch.setenv(VISIBLE, "4,GPU-8f6a,6")
    gpus = choose_gpus("1,2")
    assert gpus == ["GPU-8f6a", "6"]
    assert "CUDA_DEVICE_ORDER" not in worker_environment(0, 2, gpus)
    with pytest.raises(UsageError, match="no GPU 4 within"):
        choose_gpus("4")
    monkeypatch.setenv(VISIBLE, "")
    with pytest.raises(UsageError, match="hides every GPU"):
        choose_gpus("0")


@pytest.mark.parametrize("flag", ["", "0,", "-1", "cuda:0", "0 1", "none,0", "²"])
def test_nonsense_is_refused_with_an_example(flag):
    with pytest.raises(UsageError, match="--gpus 0,2"):
        choose_gpus(flag)


def test_more_workers_than_gpus_share_them_evenly():
    added = [worker_environment(slot, 7, ["0", "2", "5"]) for slot in range(7)]
    assert Counter(each[VISIBLE] for each in added) == {"0": 3, "2": 2, "5": 2}
    assert {each["CUDA_DEVICE_ORDER"] for each in added} == {"PCI_BUS_ID"}
    assert [device_name(slot, ["0", uuid_of(3)]) for slot in (2, 3)] == ["gpu0", "GPU-00000003"]


def test_none_hides_every_gpu_but_finding_none_hides_nothing():
    gpus = choose_gpus("none")
    assert (len(gpus) or 1, device_name(0, gpus), device_name(0, [])) == (1, "cpu", "cpu")
    assert worker_environment(0, 1, gpus)[VISIBLE] == ""
    assert VISIBLE not in worker_environment(0, 1, [])


def test_cores_are_divided_unless_the_user_set_the_threads(monkeypatch):
    monkeypatch.setattr(devices, "usable_cpus", lambda: 32)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32 if logical else 16)
    threads = [worker_environment(0, workers, [])["OMP_NUM_THREADS"] for workers in (1, 3, 64)]
    assert threads == ["16", "5", "1"]
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert worker_environment(0, 3, []) == {}


def test_the_tightest_limit_on_cpus_holds(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(48), raising=False)
    monkeypatch.setattr(devices, "_cgroup_quotas", lambda *paths: [64])
    assert usable_cpus() == 48
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "12")
    assert usable_cpus() == 12
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "6")
    assert usable_cpus() == 6
    monkeypatch.setattr(devices, "_cgroup_quotas", lambda *paths: [3])
    assert usable_cpus() == 3


@pytest.mark.parametrize(
    "files",
    [
        {"self": "0::/pod/app\n", "pod/app/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"},
        {
            "self": "5:memory:/app\n4:cpu,cpuacct:/app\n",
            "cpu,cpuacct/app/cpu.cfs_quota_us": "-1\n",
            "cpu,cpuacct/app/cpu.cfs_period_us": "100000\n",
            "cpu,cpuacct/cpu.cfs_quota_us": "250000\n",
            "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        },
    ],
    ids=["v2", "v1"],
)
def test_a_parent_cgroups_quota_is_found(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(devices._cgroup_quotas(tmp_path / "self", tmp_path)) == [3]


def sets(gpus, ranks=1, each=None):
    options = RunnerConfig(target=None, root=None, nproc_per_trial=ranks, gpus_per_trial=each)
    return devices.gpu_sets(gpus, options)


def test_gpus_are_dealt_in_whole_sets_and_threads_among_all_ranks(monkeypatch):
    five = list("01234")
    assert (sets(five, 2), sets(five, 1, 4), sets(five)) == (["0,1", "2,3"], ["0,1,2,3"], five)
    assert (sets([], 2), sets([""], 2), sets(five, 2, 0)) == ([], [""], [""])
    assert [device_name(slot, sets(five, 2), 2) for slot in (1, 2)] == ["gpu2,3", "gpu0,1"]
    monkeypatch.setattr(devices, "usable_cpus", lambda: 16)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16)
    added = worker_environment(1, 2, sets(five, 2), 2)
    assert (added[VISIBLE], added["OMP_NUM_THREADS"]) == ("2,3", "4")


@pytest.mark.parametrize(
    ("gpus", "ranks", "each"),
    [(["0"], 2, None), ([], 1, 2), (["0", "1"], 2, 1), (["MIG-a", "MIG-b"], 2, None)],
)
def test_a_trial_that_the_gpus_cannot_hold_is_refused(gpus, ranks, each):
    with pytest.raises(UsageError, match="GPU"):
        sets(gpus, ranks, each)


def test_on_amd_the_last_filter_that_is_set_is_narrowed(monkeypatch):
    monkeypatch.setattr(devices, "_nvidia_gpus", dict)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv(devices.ROCR, "4,5,6")
    assert worker_environment(1, 3, choose_gpus(None)) == {devices.ROCR: "5"}
    monkeypatch.setenv(devices.HIP, "0,2")
    assert worker_environment(1, 2, choose_gpus(None)) == {devices.HIP: "2", VISIBLE: "2"}
    assert worker_environment(0, 1, choose_gpus("none")) == {devices.HIP: "-1", VISIBLE: ""}


@pytest.mark.slow
def test_amds_variables_mean_nothing_on_a_machine_with_nvidias_gpus():
    assert choose_with_nvml("gg", None, HIP_VISIBLE_DEVICES="5") == [["0", "1"]]


def test_amd_gpus_are_found_in_the_kernels_list_under_a_rocm_torch(tmp_path, monkeypatch):
    nodes = [(0, 0, 0), (304, 128, 0xAB), (304, 129, 0xCD), (304, 130, 0xEF)]  # The first is a CPU.
    for index, (simds, minor, uuid) in enumerate(nodes):
        (node := tmp_path / "nodes" / str(index)).mkdir(parents=True)
        facts = f"simd_count {simds}\ndrm_render_minor {minor}\nunique_id {uuid}\n"
        (node / "properties").write_text(facts)
    for name in ("renderD128", "renderD130", "version.py"):
        (tmp_path / name).touch()
    monkeypatch.setattr(devices, "_nvidia_gpus", dict)
    monkeypatch.setattr(devices, "_AMD_NODES", tmp_path / "nodes")
    monkeypatch.setattr(devices, "_RENDER_DEVICES", tmp_path)
    monkeypatch.setattr(devices, "find_spec", lambda _: SimpleNamespace(origin=tmp_path / "x"))
    (tmp_path / "version.py").write_text("cuda = '13.0'\nhip: Optional[str] = None\n")
    assert choose_gpus(None) == []
    (tmp_path / "version.py").write_text("cuda = None\nhip: Optional[str] = '7.1'\n")
    assert (choose_gpus(None), choose_gpus("GPU-00000000000000ef")) == (["0", "1"], ["1"])
    assert worker_environment(1, 2, ["0", "1"])[devices.ROCR] == "1"


def test_a_gpu_that_never_succeeds_beside_sound_ones_goes_after_three_failures():
    health = GpuHealth(["gpu0", "gpu1"], limit=10)
    for _ in range(10):
        health.succeeded("gpu1")
    assert [health.failed("gpu0", trial) for trial in (4, 5, 6)] == [[], [], [4, 5, 6]]
    assert not any(health.failed("gpu1", trial) for trial in range(30)), "the last one stays"


def test_one_that_breaks_later_goes_at_the_limit():
    health = GpuHealth(["gpu0", "gpu1"], limit=5)
    for device in ["gpu0", "gpu1"] * 20:
        health.succeeded(device)
    assert [bool(health.failed("gpu0", trial)) for trial in range(5)] == [False] * 4 + [True]


def test_a_space_in_which_a_third_of_the_trials_fail_seldom_costs_a_gpu():
    rng, devices, losses = random.Random(0), [f"gpu{i}" for i in range(4)], 0
    for _ in range(200):
        health = GpuHealth(devices, limit=10)
        for trial in range(300):
            device = rng.choice(devices)
            if rng.random() < 1 / 3:
                losses += bool(health.failed(device, trial))
            else:
                health.succeeded(device)
    assert losses <= 4


def test_a_study_that_would_stop_is_spared_only_for_three_failures_on_one_gpu():
    health = GpuHealth(["gpu0", "gpu1"], limit=1)
    found = [health.failed("gpu0", trial, would_stop=True) for trial in range(3)]
    assert found == [[], [], [0, 1, 2]]


@pytest.mark.parametrize(("own", "others", "needed"), [(0, 20, 3), (0, 1, 44), (1, 20, 1000)])
def test_expected_errors_need_more_evidence(own, others, needed):
    health = GpuHealth(["gpu0", "gpu1"], limit=10)
    for device in ["gpu0"] * own + ["gpu1"] * others:
        health.succeeded(device)
    found = next(filter(None, (health.failed("gpu0", t, expected=True) for t in range(2000))))
    assert found == [*range(needed)]
    assert not any(health.failed("gpu1", trial) for trial in range(30)), "the last one stays"


def test_a_space_in_which_most_trials_raise_an_expected_error_seldom_costs_a_gpu():
    rng, devices = random.Random(0), [f"gpu{i}" for i in range(4)]

    def loses_a_gpu():
        health = GpuHealth(devices, limit=10)
        for device in rng.sample(devices * 5, 20):  # Each goes on until it has a trial to train.
            while rng.random() < 0.9:
                if health.failed(device, 0, expected=True):
                    return True
            health.succeeded(device)
        return False

    assert sum(loses_a_gpu() for _ in range(200)) <= 4
