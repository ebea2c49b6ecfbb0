"""Every warning and failure is caused for real. Only a CUDA build of torch is a stand-in."""

import json
import os
import shutil
import sys
from contextlib import closing
from pathlib import Path

import cluster
import optuna
import pytest
import servers
from nvml_stand_in import nvml_environment
from objectives import QUICK
from proxy import Proxy
from roles import PASSWORD, new_role
from yard import COMMAND, ROOT, Yard, has_namespaces, require, wait_until

from trialyard.hpo import doctor as checks
from trialyard.hpo.doctor import check_database, check_folder, check_versions
from trialyard.hpo.study.locator import StudyLocator
from trialyard.storage import Storage

DIRECT = [kind for kind in servers.SERVER_KINDS if kind != "pgbouncer"]
RUN = ("run", "tune.py", "--direction=minimize", "--trials=1")
NO_SLURM = {"PATH": str(Path(sys.executable).parent), "CUDA_VISIBLE_DEVICES": ""}


def troubles(findings):
    """Each as one text: its status, its check and its message."""
    return [f"{f.status} {f.check}: {f.message}" for f in findings if f.status != "ok"]


def the_trouble(findings):
    (found,) = troubles(findings)
    return found


def database(url, workers=1):
    return list(check_database(StudyLocator(root=Path("runs"), storage=url), workers))


def test_a_sound_machine_is_fine_and_nothing_is_changed(any_yard):
    yard = any_yard
    before = sorted(yard.dir.parent.rglob("*"))
    lines = yard("doctor", env=NO_SLURM).out.splitlines()
    assert {line.split()[0] for line in lines} == {"ok"}
    assert {"versions", "gpu", "database", "folder", "slurm"} <= {line.split()[1] for line in lines}
    assert [p for p in sorted(yard.dir.parent.rglob("*")) if "command-" not in p.name] == before
    if not yard.url.startswith("sqlite"):
        with pytest.raises(Exception, match="studies"):
            servers.execute(yard.url, "SELECT * FROM studies")


def test_failures_exit_with_1_and_show_no_password(yard):
    url = f"postgresql://me:{PASSWORD}@127.0.0.1:{servers.free_port()}/x"
    env = NO_SLURM | {"TRIALYARD_STORAGE": url, "CUDA_VISIBLE_DEVICES": "97"}
    done = yard("doctor", "--json", "--dir", yard.write("a-file", ""), env=env, code=1)
    failed = {f["check"]: f["message"] for f in json.loads(done.out) if f["status"] == "failure"}
    assert list(failed) == ["gpu", "database", "folder"]
    assert "CUDA" in failed["gpu"] and "server is running" in failed["database"]
    assert PASSWORD not in done.out + done.err and "Traceback" not in done.err


def test_a_version_that_is_too_old(tmp_path, monkeypatch):
    for name, version in (("optuna", "3.6.1"), ("lightning", "2.0.0")):
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    needed, optional = troubles(check_versions())
    assert needed.startswith("failure versions: optuna is 3.6.1") and "pip install" in needed
    assert optional.startswith("warning versions: lightning is 2.0.0")


def test_a_package_that_is_missing(tmp_path, monkeypatch):
    (folder := tmp_path / "trialyard-9.dist-info").mkdir()
    needs = "Requires-Dist: not-installed>=2\nRequires-Dist: nor-this; extra == 'report'\n"
    (folder / "METADATA").write_text(f"Name: trialyard\nVersion: 9\n{needs}")
    monkeypatch.syspath_prepend(tmp_path)
    found = the_trouble(check_versions())
    assert found.startswith("failure versions: not-installed is missing")
    assert found.endswith("pip install 'not-installed>=2'")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import ctypes; ctypes.CDLL('libtorch_gone.so')", "libtorch_gone.so"),
        ("import os, signal; os.kill(os.getpid(), signal.SIGKILL)", "SIGKILL"),
    ],
    ids=["raises", "dies"],
)
def test_a_torch_that_cannot_be_imported(tmp_path, monkeypatch, source, words):
    (tmp_path / "torch.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    found = the_trouble(checks.check_gpus([]))
    assert found.startswith("failure gpu") and words in found and "Install torch again" in found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("none", "ok", "gpu0: Stand-in, 70.0 of 80.0 GiB free"),
        ("full", "warning", "End what is using it"),
        ("old driver", "failure", "needs CUDA 13.0, and the driver runs up to 12.4"),
        ("no device", "failure", "Check nvidia-smi"),
        ("old card", "failure", "compute capability 7.0"),
        ("new card", "failure", "for a newer CUDA"),
        ("broken", "failure", "ECC error encountered. Check its driver"),
        ("hung", "failure", "torch hung"),
    ],
)
def test_a_gpu_that_torch_cannot_use(monkeypatch, fault, status, words):
    paths = [str(ROOT / "tests/support/cuda_stand_in"), os.environ.get("PYTHONPATH", "")]
    variables = {"CUDA_FAULT": fault, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    for name, value in (nvml_environment("g") | variables).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(checks, "GPU_WAIT_SECONDS", 1 if fault == "hung" else 240)
    (found,) = checks.check_gpus(["0"])
    assert found.status == status and words in found.message


def test_a_database_that_is_not_ours_or_no_url(tmp_path):
    (tmp_path / "notes.db").write_text("epoch,loss\n" * 100)
    assert "name another" in the_trouble(database(f"sqlite:///{tmp_path}/notes.db"))
    assert "cannot be made" in the_trouble(database(f"sqlite:///{tmp_path}/notes.db/s.db"))
    assert "Write it as" in the_trouble(database("no url"))
    Storage(url := f"sqlite:///{tmp_path}/s.db").close()
    assert troubles(database(url)) == [] and len(list(tmp_path.iterdir())) == 2
    servers.execute(url, "UPDATE yard_version SET version = 99")
    assert "Upgrade trialyard" in the_trouble(database(url))


@pytest.mark.parametrize("kind", DIRECT)
def test_privileges_before_and_after_the_tables_are_made(server, kind):
    url = server(kind).new_database()
    for _ in ("empty", "ready"):
        found = the_trouble(database(new_role(url, "SELECT")))
        assert found.startswith("failure privileges") and "GRANT" in found
        assert troubles(database(url)) == []
        Storage(url).close()


def test_tables_of_another_owner_and_their_sequences(server):
    url = server("postgres").new_database()
    optuna.create_study(storage=url)
    role = new_role(url, "ALL")
    assert "ON ALL SEQUENCES" in the_trouble(database(role))
    servers.execute(url, "GRANT USAGE ON ALL SEQUENCES IN SCHEMA public TO PUBLIC")
    assert "only their owner" in the_trouble(database(role))


@pytest.mark.parametrize("kind", DIRECT)
def test_too_few_connections(server, kind):
    url = server(kind).new_database()
    assert troubles(database(new_role(url, "ALL", 4), workers=3)) == []
    assert "for 3 of 4 workers" in the_trouble(database(new_role(url, "ALL", 4), workers=4))
    assert the_trouble(database(new_role(url, "ALL", 1))).startswith("failure connections")


def test_a_distant_server_gets_a_warning_from_run_too(server, tmp_path):
    with closing(Proxy(server("postgres").new_database())) as proxy:
        Storage(proxy.url).close()
        proxy.delay_seconds = 0.03
        assert the_trouble(database(proxy.url)).startswith("warning round trip")
        with closing(Yard(tmp_path, proxy.url)) as yard:
            yard.write("tune.py", QUICK)
            run = yard.start(*RUN)
            wait_until(
                lambda: "Warning: the database answers in" in run.err or run.poll() is not None
            )
            proxy.delay_seconds = 0
            assert "Warning: the database answers in" in run.finish().err


def test_what_a_mount_refuses_and_sqlite_on_it(limited_mount):
    hard, soft = troubles(check_folder(limited_mount / "runs"))
    assert "warning folder" in hard and "hard links" in hard and "symbolic links" in soft
    assert "one host only" in the_trouble(database(f"sqlite:///{limited_mount}/s.db"))
    assert list(limited_mount.iterdir()) == []
    (limited_mount / "no-renames").touch()
    assert troubles(check_folder(limited_mount))[0].startswith("failure folder")


@pytest.mark.parametrize("limited_mount", ["sshfs"], indirect=True)
def test_sqlite_on_a_network_file_system(limited_mount, monkeypatch):
    found = the_trouble(database(url := f"sqlite:///{limited_mount}/s.db"))
    assert found.startswith("failure database") and "network file system (fuse.sshfs)" in found
    monkeypatch.setenv("TRIALYARD_SINGLE_HOST", "1")
    assert troubles(database(url)) == []


@pytest.mark.parametrize(
    ("mount", "code", "words"),
    [
        ("-o size=100m", 0, "Checkpoints need more"),
        ("-o size=1m", 1, "Checkpoints need more"),
        ("-o nr_inodes=2", 1, "takes no files"),
        ("&& touch runs/studies.db && mount -o remount,ro runs", 1, "studies.db is read-only"),
    ],
)
def test_a_disk_that_is_small_full_or_read_only(yard, mount, code, words):
    if not has_namespaces():
        pytest.skip("a mount of its own needs the right to make namespaces")
    (yard.dir / "runs").mkdir()
    script = f'mount -t tmpfs tmpfs runs {mount} && exec "$@"'
    program = [shutil.which("unshare"), "--mount", "sh", "-c", script, "sh", *COMMAND]
    assert words in yard("doctor", program=program, env={"CUDA_VISIBLE_DEVICES": ""}, code=code).out


@pytest.mark.slow
def test_slurm(tmp_path, monkeypatch):
    def found(url="postgresql://db.example.org/x"):
        return troubles(checks.check_slurm(StudyLocator(root=tmp_path, storage=url)))

    require(cluster.installed(), "slurm-wlm")
    with cluster.Cluster() as running:
        monkeypatch.setenv("SLURM_CONF", running.env["SLURM_CONF"])
        monkeypatch.setattr(checks, "SLURM_WAIT_SECONDS", 120)
        assert ["killed after 5 s" in each for each in found()] == [True]
        assert "cannot share SQLite" in found(None)[1]
        assert "Only jobs on this host" in found("mysql://127.0.0.1/x")[1]
        for name in ("local", "cheap", "urgent"):
            running("scontrol", "update", f"PartitionName={name}", "State=DOWN")
        assert "No partition is up" in found()[0]
        monkeypatch.setattr(checks, "SLURM_WAIT_SECONDS", 0.5)
        with running.frozen():
            assert "does not answer" in found()[0]
    (tmp_path / "sbatch").symlink_to(shutil.which("sbatch"))
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        assert "squeue is not on the PATH" in found()[0]
