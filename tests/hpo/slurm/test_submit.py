"""What reaches a job from the command line, and what is refused before any job."""

import re
import sys

import psutil
import pytest
from cluster import PLAIN, wait_gently
from nvml_stand_in import nvml_environment
from servers import free_port

ODD = """a b'c"d $(touch made) `touch made` %j %% # ; é"""
PASSWORD = "s3cret-Passw0rd"


def test_typed_text_stays_text_and_the_password_stays_in_the_environment(login, slurm):
    file = login.write(f"{ODD}\n.py", PLAIN)
    arguments = [ODD, "one\r\n#SBATCH --hold\n", "", "back\\slash", "--timeout=1", "run"]
    url = login.url.replace("postgres@", f"postgres:{PASSWORD}@")
    login.hold(0)
    words = (
        *("submit", file, "--direction=minimize", "--trials=1", f"--study=-{ODD}\n"),
        *(f"--dir={ODD}", f"--job-name={ODD}\\", f"--sbatch=--comment={ODD}\\"),
        *("--sbatch=--export=NONE", "--setup=export SET_UP='it ran'"),
        *("--", *arguments),
    )
    done = login(words[0], "--dry-run", *words[1:], env={"TRIALYARD_STORAGE": url})
    # By hand, so that sbatch has only the #SBATCH lines to go by.
    login.write("job.sh", done.out)
    by_hand = login("--parsable", "--hold", "job.sh", program=["sbatch"]).out.strip()
    assert slurm.field(by_hand, "Name") == slurm.field(by_hand, "Comment") == f"{ODD}\\"

    array = login(*words, env={"TRIALYARD_STORAGE": url}).out.split()[2].rstrip(":")
    login.began(0)
    running = [" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])]
    assert any("slurm.job" in line and str(login.dir) in line for line in running)
    assert not any(PASSWORD in line for line in running)
    assert PASSWORD not in slurm("scontrol", "show", "job", array)
    assert PASSWORD not in slurm("scontrol", "write", "batch_script", array, "-")
    login.hold()
    slurm.until(array, "State", "COMPLETED")

    (trial,) = login.trials(f"-{ODD}\n")
    assert (trial.user_attrs["argv"], trial.user_attrs["SET_UP"]) == (arguments, "it ran")
    assert (login.dir / ODD / "slurm" / f"{array}_0.log").stat().st_size
    assert not (login.dir / "made").exists()
    for path in filter(lambda path: path.is_file(), login.dir.parent.rglob("*")):
        assert PASSWORD.encode() not in path.read_bytes(), path


def test_a_runner_takes_its_cpus_and_gpus_from_its_own_allocation(login, slurm):
    # As if submitted from within another job, on a node whose driver shows four GPUs.
    outer = {"SLURM_JOB_ID": "999", "SLURM_CPUS_PER_TASK": "8", "CUDA_VISIBLE_DEVICES": "3"}
    env = {"OMP_NUM_THREADS": None, **outer, **nvml_environment("gggg")}
    login.hold(0, 1)
    login.submit("--trials=2", "--study=two", "--cpus=2", "--gpus-per-job=2", env=env)
    login.began(0)
    login.began(1)
    login.hold()
    login.submit("--trials=1", "--study=none", env=env)
    slurm.drained()

    def given(study):
        attrs = [trial.user_attrs for trial in login.trials(study)]
        return sorted((a["CUDA_VISIBLE_DEVICES"], a["OMP_NUM_THREADS"]) for a in attrs)

    assert given("two") == [("0", "1"), ("1", "1")]
    assert given("none") == [("", "1")]

    refused = login("submit", "train.py", "--study=two", "--direction=maximize", code=2)
    assert "has the direction minimize" in refused.err


def test_what_would_fail_in_the_queue_is_refused_and_leaves_nothing(login, slurm):
    usual = ("submit", "train.py", "--direction=minimize", "--trials=1")
    closed = f"postgresql://me:{PASSWORD}@127.0.0.1:{free_port()}/none"
    for arguments, env, message in [
        ((*usual, "--partition=nowhere"), {"SBATCH_PARTITION": "local"}, "nvalid partition"),
        (usual, {"PATH": str(login.dir)}, "sbatch is not on the PATH"),
        (usual, {"TRIALYARD_STORAGE": closed}, "is unavailable"),
        (usual[:2], {}, "a direction is never guessed"),
        ((*usual, "--sbatch=--error=missing/log"), {}, "does not exist"),
    ]:
        refused = login(*arguments, env=env, code=2)
        assert message in refused.err
        assert PASSWORD not in refused.err
    assert not slurm("squeue", "-h")
    assert [path.name for path in login.dir.iterdir()] == ["train.py"]
    assert (
        login.query("SELECT * FROM studies") == login.query("SELECT * FROM yard_submissions") == []
    )


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    """In this process, and so without the cost of one: it needs neither Slurm nor a database."""
    from click.testing import CliRunner

    from trialyard.hpo.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["trialyard", "--"])
    (tmp_path / "train.py").write_text("def objective(trial): ...")
    (tmp_path / "broken.py").write_text("def objective(trial)")
    (tmp_path / "new\nline" / "slurm").mkdir(parents=True)

    def call(*arguments, storage="postgresql://me@127.0.0.1/none"):
        words = ["submit", "--dry-run", *arguments]
        return CliRunner().invoke(main, words, env={"TRIALYARD_STORAGE": storage})

    return call


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "does not exist"),
        (["broken.py"], "cannot be read as Python"),
        (["train.py", "--storage="], "cannot share SQLite"),
        (["train.py", "--storage=sqlite:///a.db"], "cannot share SQLite"),
        (["train.py", "--gpus=2"], "--gpus-per-job"),
        (["train.py", "--gpus-per-job=two"], "is no count"),
        (["train.py", "--time=soon"], "no time limit"),
        (["train.py", "--time=5m", "--signal=5m"], "leaves a job no time"),
        (["train.py", "--signal=30", "--grace=2m"], "Leave one of them out"),
        (["train.py", "--gpus-per-job=2", "--nproc-per-trial=4"], "does not fit a job"),
        (["train.py", "--gpus-per-trial=2"], "--gpus-per-job"),
        (["train.py", "--baseline=lr"], "not NAME=VALUE"),
        (["train.py", "--signal=KILL@60"], "no warning"),
        (["train.py", "--partition=a\n#SBATCH --hold"], "control character"),
        (["train.py", "--dir=new\nline"], "another --dir"),
        (["train.py", "--sbatch=touch made"], "not a long option"),
        (["train.py", "--sbatch=--array=0-9"], "Use --jobs"),
        (["train.py", "--sbatch=--arr=0-9"], "Use --jobs"),
        (["train.py", "--sbatch=--ntasks=4"], "use --workers"),
        (["train.py", "--", "--db-password", "abc"], "holds a password"),
        (["train.py", "--setup=export PGPASSWORD=abc"], "holds a password"),
        (["train.py", "--", "--data=postgresql://me:abc@127.0.0.1/data"], "holds a password"),
    ],
)
def test_bad_input_is_refused_with_its_remedy(dry_run, arguments, message):
    result = dry_run(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        (["--gpus-per-job=a100:4"], "#SBATCH --cpus-per-task=4"),
        (["--time=90"], "#SBATCH --time=01:30:00"),
        (["--time=90s"], "#SBATCH --time=00:02:00"),
        (["--time=1-12"], "#SBATCH --time=1-12:00:00"),
        (["--time=2:30"], "#SBATCH --time=00:03:00"),
        (["--time=4h"], "#SBATCH --signal=B:USR1@60"),
        (["--time=1m"], "#SBATCH --signal=B:USR1@10"),
        (["--workers=3"], "#SBATCH --cpus-per-task=3"),
        (["--gpus-per-job=a100:2", "--gres=tmp:1G"], "#SBATCH --gres=gpu:a100:2,tmp:1G"),
        (["--sbatch=--qos high --exclusive"], "#SBATCH --qos=high\n#SBATCH --exclusive"),
        (["--setup=export PGPASSWORD=$(cat pw)"], "export PGPASSWORD=$(cat pw)"),
    ],
)
def test_the_script_says_what_was_asked(dry_run, arguments, line):
    assert f"\n{line}\n" in dry_run("train.py", *arguments).stdout


def test_every_option_of_run_reaches_the_job(dry_run):
    from trialyard.hpo.cli.run import run_command

    given = [
        *("--direction=minimize", "--trials=7", "--total-epochs=8", "--timeout=9", "--workers=2"),
        *("--gpus=none", "--sampler=tpe", "--pruner=curve", "--seed=0", "--keep-best=all"),
        *("--isolate", "--max-failures=0", "--trial-timeout=1.5", "--lease-timeout=11"),
        *("--no-progress", "--no-tensorboard", "--no-csv", "--study=s", "--grace=20"),
        *("--pause", "--max-paused=3", "--from=old", "--baseline=x=1"),
        *("--nproc-per-trial=2", "--gpus-per-trial=0", "--independent", "--accept-changes"),
    ]
    flags = {p.opts[0] for p in run_command.params if p.opts[0].startswith("--")}
    apart = {"--dir", "--storage", "--single-host", "--no-wait"}
    assert flags - apart == {word.partition("=")[0] for word in given}
    passed = dry_run("train.py", *given).stdout.partition("    run ")[2].split()
    assert {word for word in passed if re.match("--(?!dir=)", word)} == set(given)


def test_help_imports_nothing_heavy(yard):
    imports = yard.python("-X", "importtime", "-m", "trialyard", "submit", "--help").err
    names = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "click" in names
    assert not names & {"optuna", "sqlalchemy", "torch"}


@pytest.mark.parametrize(
    ("arguments", "warning", "grace"),
    [([], 60, 50), (["--signal=5m"], 300, 290), (["--grace=3m"], 190, 180), (["--time=1m"], 10, 8)],
)
def test_the_grace_and_the_warning_fit_each_other(dry_run, arguments, warning, grace):
    words = dry_run("train.py", *arguments).stdout.split()
    assert {f"--signal=B:USR1@{warning}", f"--grace={grace}"} <= set(words)


def test_a_job_runs_two_ranks_with_pausing_and_a_baseline(login, slurm):
    login.write(
        "train.py",
        """
        import os, torch, trialyard
        data = [(torch.full((4, 1), float(n)), torch.ones(4, 1)) for n in range(5)]

        def objective(trial):
            open(f"rank-{os.environ['RANK']}", "w").close()
            model = torch.nn.Linear(1, 1)
            optimizer = torch.optim.SGD(model.parameters(), trial.suggest_float("lr", 1e-3, 0.1))
            loss = torch.nn.functional.mse_loss
            return trialyard.fit(trial, model, optimizer, train=data, val=data, loss=loss, epochs=4)
        """,
    )
    login.submit("--trials=2", "--nproc-per-trial=2", "--pause", "--baseline=lr=0.01")
    wait_gently(lambda: sum(state in ("COMPLETE", "PRUNED") for state in login.states()) == 2)
    assert (login.trials()[0].params, len(login.trials())) == ({"lr": 0.01}, 2)
    assert sorted(path.name for path in login.dir.glob("rank-*")) == ["rank-0", "rank-1"]


SWEEP = """\
command: report {x}
monitor: acc
direction: maximize
parameters:
  x: {low: 1, high: 9}
"""


def test_a_job_runs_a_program_that_its_set_up_provides(login, slurm):
    login.write("bin/report", '#!/bin/sh\necho "acc=$1"\n').chmod(0o755)
    login.write("sweep.yaml", SWEEP.replace("high: 9", "high: 0"))
    assert "line 5" in login("submit", "sweep.yaml", "--trials=2", code=2).err

    login.write("sweep.yaml", SWEEP)
    login("submit", "sweep.yaml", "--trials=2", "--setup=export PATH=$PWD/bin:$PATH")
    slurm.drained()
    assert login.study("sweep").direction.name == "MAXIMIZE"
    assert [trial.value - trial.params["x"] for trial in login.trials()] == [0, 0]


def test_waiting_jobs_run_the_source_as_it_was_submitted(login, slurm):
    script = "from parts.score import score\ndef objective(trial): return score()"
    login.write("train.py", script)
    login.write("parts/score.py", "def score(): return 1")
    beside = "open(__file__.replace('main.py', 'offset')).read()"
    login.write("main.py", f"from parts.score import score\nprint('acc=', score() + int({beside}))")
    login.write("offset", "10")
    login.write("sweep.yaml", SWEEP.replace("report", f"{sys.executable} main.py"))
    arrays = [login.submit("--trials=1", "--sbatch=--hold")]
    arrays += [login("submit", "sweep.yaml", "--trials=1", "--sbatch=--hold").out.split()[2][:-1]]
    assert {path.stat().st_mode & 0o77 for path in login.dir.glob("runs/slurm/source-*")} == {0}

    (login.dir / "train.py").unlink()
    for name in ("parts/score.py", "main.py", "sweep.yaml"):
        login.write(name, "half an edit (")
    slurm("scontrol", "release", ",".join(arrays))
    slurm.drained()
    assert [login.trials(name)[0].value for name in ("train", "sweep")] == [1, 11]


def test_a_job_stops_for_an_edit_that_no_copy_can_hide_and_for_no_other(login, slurm):
    reading = "def objective(trial): return int(open('config.yaml').read())"
    running = "import os\ndef objective(trial): return int(os.popen('sh job.sh').read())"
    files = {"reads.py": reading, "runs.py": running, "config.yaml": "1", "job.sh": "echo 1"}
    files |= {"module.py": "print('acc=1')", "kept.py": "print('acc=1')", "plot.py": ""}
    files |= {
        "go.sh": f"{sys.executable} kept.py",
        "shell.yaml": SWEEP.replace("report", "sh go.sh"),
    }
    files |= {"by-name.yaml": SWEEP.replace("report", f"{sys.executable} -m module")}
    for name, text in files.items():
        login.write(name, text)
    asked, arrays = ("--trials=1", "--direction=maximize", "--sbatch=--hold"), []
    for name in ("reads.py", "runs.py", "by-name.yaml", "shell.yaml"):
        arrays.append(login("submit", name, *asked).out.split()[2][:-1])
    for name in ("config.yaml", "job.sh", "module.py", "plot.py"):
        login.write(name, "2")
    slurm("scontrol", "release", ",".join(arrays))
    slurm.drained()
    logs = "".join(path.read_text() for path in login.dir.glob("runs/slurm/*.log"))
    named = re.findall(r"Changed since `submit`: (\S+)\. ", logs)
    assert sorted(named) == ["config.yaml", "job.sh", "module.py"]
    assert [trial.value for trial in login.trials("shell")] == [1]
