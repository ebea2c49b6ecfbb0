"""``run_command`` under stock Optuna, with real programs."""

import csv
import json
import math
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import optuna
import psutil
import pytest
from sqlalchemy import make_url
from yard import is_gone

import trialyard
from trialyard.storage import secrets
from trialyard.storage.sql import url
from trialyard.storage.trial_folders import begin_attempt, has_checkpoint
from trialyard.trials.command.failures import CommandFailed
from trialyard.trials.command.options import fill
from trialyard.trials.context import Decision, Interrupted, TrialContext, TrialInfo, running


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(code, *words, pruner=None, **options):
    """A trial of this Python program, which is given as a file so that its braces stay."""
    Path("program.py").write_text(f"import json, os, signal, subprocess, sys, time\n{code}")
    command = [sys.executable, "-S", "program.py", *words]
    options = {"monitor": "acc", "tensorboard": False} | options

    def objective(trial):
        trial.suggest_categorical("text", ["a b; $(touch made) {dir}"])
        return trialyard.run_command(trial, command, **options)

    study = optuna.create_study(direction=options.get("direction", "maximize"), pruner=pruner)
    study.optimize(objective, n_trials=1, catch=CommandFailed)
    return study.trials[0]


def printing(*lines):
    return "".join(f"print({line!r})\n" for line in lines)


@pytest.mark.parametrize(
    ("word", "filled"),
    [
        ("--a={a}/{a}", ["--a={b}/{b}"]),
        ("{b}", []),
        ("", [""]),
        ("{{a}}{{{a}}}", ["{a}{{b}}"]),
        ("${a}/${now:${a}}", ["${a}/${now:${a}}"]),
        ('{"x":{"y":{a}}}', ['{"x":{"y":{b}}}']),
        ("{c}", ["64", "3 2"]),
        ("c={c}", ["c=[64,3 2]"]),
    ],
)
def test_filling_a_word(word, filled):
    assert fill([word], {"a": "{b}", "b": "", "c": ("64", "3 2")}) == filled


def test_a_loss_of_zero_in_an_epoch_without_validation_does_not_win():
    def best(*values, monitor="loss", **options):
        program = printing(*(f"{monitor} {value:.4f}" for value in values))
        return run(program, monitor=monitor, direction="minimize", **options).value

    assert best(0, 0.71, 0, 0.52) is best(0.71, 0, 0.52) is None
    assert best(0, 0.71, 0, 0.52, pattern=r"loss (?!0\.0+\b)(\S+)") == 0.52
    assert best(0.5, 0, 0.0001) == best(0, 0.033, monitor="error") == 0
    assert best(0.9, 0.4, 0.1, 0, 0.025) == 0
    assert best(0.9, 0.7, 0.6, 0, 0, 0.4) is best(2.3, 0, 0, 0.2) is None


def test_both_patterns_that_the_refusal_of_a_zero_offers_work_for_a_file():
    source = "open(sys.argv[1] + '/m.csv', 'w').write('epoch,val_loss\\n1,0.3\\n2,0\\n3,0.025')"
    options = {"source": "m.csv", "monitor": "val_loss", "direction": "minimize"}
    refusal = run(source, "{dir}", **options).user_attrs["yard:error"]
    patterns = re.findall("'(val_loss.*?)'", refusal)
    curves = [run(source, "{dir}", pattern=p, **options).intermediate_values for p in patterns]
    assert curves == [{1: 0.3, 2: 0, 3: 0.025}, {1: 0.3, 3: 0.025}]
    with pytest.raises(ValueError, match=r"as in 'val_loss 0\.5'"):
        run(source, "{dir}", pattern=r"accuracy is (\S+)", **options)


def test_the_program_gets_its_words_as_they_are_and_the_log_gets_no_secret(capfd):
    source = "json.dump(sys.argv[1:], open('argv', 'w')); print('acc=1', end='')"
    trial = run(source, "{text}", "{dir}", "{seed}", "{port}", "--api-key", "hunter2")
    text, folder, seed, port, *_ = json.loads(Path("argv").read_text())
    assert (text, trial.value) == (trial.params["text"], 1)
    assert Path(folder).is_dir() and seed.isdigit() and int(port) > 1023
    assert "--api-key ***" in (log := capfd.readouterr().err) and "hunter2" not in log


def test_the_curve_has_the_programs_epochs_once_and_the_value_is_the_best():
    lines = ["epoch 0 acc=1", "epoch 0 acc=1", "epoch 1 acc=3", "epoch 4 acc=2", "epoch 1 acc=3"]
    trial = run(printing(*lines))
    assert (trial.intermediate_values, trial.value) == ({1: 1, 2: 3, 5: 2}, 3)
    assert "yard:epochs" not in trial.user_attrs


def test_a_later_step_of_an_epoch_is_a_report_and_a_line_that_repeats_one_is_not():
    lines = ["epoch 0 step 5 acc=0.123", "Saved (acc=0.12)", "epoch 0 step 9 acc=0.8"]
    lines += ["final acc=0.9"]
    assert run(printing(*lines)).intermediate_values == {1: 0.123, 2: 0.8, 3: 0.9}


@pytest.mark.parametrize("word", ["~/data", "--data=~/data", "$HOME/data"])
def test_what_only_a_shell_would_expand_is_refused(word):
    with pytest.raises(ValueError, match="No shell runs the command"):
        trialyard.run_command(None, f"echo {word}", monitor="acc", direction="maximize")


def test_epochs_gives_an_eta_and_is_no_limit():
    class Etas(trialyard.Observer):
        def on_epoch(self, progress):
            seen.append((progress.epoch, progress.epochs, bool(progress.eta_seconds)))

    seen = []
    trial = run(printing("acc=1", "acc=2", "acc=3"), epochs=2, observers=[Etas()])
    assert seen == [(1, 2, True), (2, 2, False), (3, None, False)]
    assert trial.value == 3


@pytest.mark.parametrize(
    ("lines", "options", "state", "outcome", "value"),
    [
        (["acc=2", "acc=1", "acc=1"], {"patience": 2}, "COMPLETE", "plateau", 2),
        (["acc=2", "acc=nan"], {}, "COMPLETE", "diverged", 2),
        (["acc=NaN"], {}, "PRUNED", "diverged", math.nan),
        (["acc=2"], {"pruner": optuna.pruners.ThresholdPruner(lower=5)}, "PRUNED", "pruned", 2),
    ],
)
def test_a_verdict_ends_the_program(lines, options, state, outcome, value):
    source = f"open('pid', 'w').write(str(os.getpid()))\n{printing(*lines)}signal.pause()"
    trial = run(source, **options)
    assert (trial.state.name, trial.user_attrs["yard:outcome"]) == (state, outcome)
    assert math.isnan(value) or trial.value == value
    assert not psutil.pid_exists(int(Path("pid").read_text()))


def test_at_a_plateau_the_weights_are_those_of_the_value():
    source = "open(sys.argv[1], 'w').write('9')\nos.write(1, b'acc=2\\nacc=1\\nacc=9\\n')\n"
    trial = run(source + "signal.pause()", "{dir}/w.pt", patience=1, weights="w.pt")
    assert (trial.value, trial.user_attrs["yard:outcome"]) == (9, "plateau")
    assert Path("runs", trial.user_attrs["yard:checkpoint"]).read_text() == "9"


@pytest.mark.parametrize(
    ("source", "outcome", "said"),
    [
        ("print('acc=1\\n' + 'noise\\n' * 999); sys.exit('no data')", "error", "no data"),
        ("raise RuntimeError('CUDA out of memory. Tried')", "oom", "Tried"),
        ("raise MemoryError", "oom", "status 1"),
        ("print('out of memory, retrying'); raise KeyError('x')", "error", "KeyError"),
        ("print('acc=1'); os.kill(os.getpid(), signal.SIGTERM)", "error", "SIGTERM"),
        ("print('accuracy \\x1b[1mis\\x07 0.9')", "error", r"accuracy is\x07 0.9"),
        ("sys.exit('postgresql://me:hunter2@db/x')", "error", "me:***@db"),
    ],
)
def test_a_failure_shows_the_end_of_the_output(source, outcome, said):
    noted = run(source).user_attrs
    assert noted["yard:outcome"] == outcome
    assert said in noted["yard:error"]


def test_a_missing_program():
    with pytest.raises(CommandFailed, match="'no-such-program' could not be started"):
        trialyard.run_command(None, "no-such-program -x", monitor="acc", direction="maximize")


@pytest.mark.slow
def test_a_flood_of_bytes_hides_no_report():
    source = "os.write(2, b'\\xff' * 5_000_000); print('x\\n' * 500_000 + 'acc=7')"
    assert run(source).value == 7


@pytest.mark.slow
def test_what_the_program_leaves_behind_is_ended_with_it():
    source = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid, file=open('pid', 'w'))
print('acc=1')
"""
    assert run(source).value == 1
    pid = int(Path("pid").read_text())
    assert not psutil.pid_exists(pid) or is_gone(psutil.Process(pid))


def test_a_file_in_the_folder_as_the_source():
    source = "open(sys.argv[1] + '/m.csv', 'w').write('acc\\n1\\n4\\n2'); print('acc=9')"
    assert run(source, "{dir}", source="m.csv").intermediate_values == {1: 1, 2: 4, 3: 2}


def test_a_target_is_not_the_value_and_a_line_that_may_be_one_fails_the_trial():
    reports = ["epoch 1 acc 0.5", "epoch 1 acc 0.7", "epoch 2 acc 0.6"]
    trial = run(printing("target acc: 0.99", *reports))
    assert (trial.intermediate_values, trial.value) == ({1: 0.5, 2: 0.7, 3: 0.6}, 0.7)
    assert "Give a pattern" in run(printing("acc: 0.99", *reports)).user_attrs["yard:error"]


def test_recorded_metrics_join_their_epoch_wherever_they_are_printed():
    lines = ["loss 5", "acc 1 top5 2", "ms 7", "loss 4", "acc 3 top5 4", "ms 8", "test_acc 9"]
    record = ["loss", "top5", "ms", "test_acc"]
    trial = run(printing(*lines), record=record)
    with Path("runs", trial.user_attrs["yard:dir"], "epochs.csv").open() as file:
        rows = [[row[name] for name in ("acc", *record)] for row in csv.DictReader(file)]
    assert rows == [["1.0", "5.0", "2.0", "7.0", ""], ["3.0", "4.0", "4.0", "8.0", "9.0"]]


def test_a_program_in_its_own_folder_sees_its_inputs_and_none_of_its_old_outputs():
    for name in ("data/a", "data/best.pt", "pkg/main.py", "last.pt", "cfg/x.yaml", "other"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("old")
    source = "open('data/best.pt', 'w'); print('acc=1')"
    options = {"inputs": ["data", "last.pt"], "resume": "--from last.pt", "weights": "data/best.pt"}
    trial = run(source, "--cfg=cfg/x.yaml", "--save", "last.pt", cwd="{dir}", **options)
    folder = Path("runs", trial.user_attrs["yard:dir"], "files")
    seen = {str(p.relative_to(folder)): p.is_symlink() for p in folder.rglob("*") if p.is_file()}
    assert seen == {"program.py": True, "cfg/x.yaml": False, "data/a": True, "data/best.pt": False}
    assert Path("data/best.pt").read_text() == "old"
    assert (
        "add what it reads to inputs" in run("open('other')", cwd="{dir}").user_attrs["yard:error"]
    )


@pytest.mark.slow
def test_a_pause_never_cuts_a_save_short_and_the_curve_is_that_of_an_unpaused_twin(tmp_path):
    class Pausing(TrialContext):
        def judge(self, result):
            return Decision.PAUSE if result.run.done % 2 else Decision.CONTINUE

    source = """
done, loss = json.load(open("last.pt")) if "last.pt" in sys.argv else (0, 1.0)
for epoch in range(done + 1, 7):
    time.sleep(0.02)
    loss = loss * 0.9 + epoch / 100
    print(f"epoch {epoch} acc={loss}")
    with open("last.pt", "w") as file:
        time.sleep(0.05)
        json.dump([epoch, loss], file)
"""
    options = {"cwd": "{dir}", "resume": "--resume last.pt"}
    twin, paused, folder = run(source, **options), None, tmp_path / "trial"
    for attempt in range(1, 8):
        own = begin_attempt(folder, attempt)
        info = TrialInfo(number=0, root=tmp_path, folder=folder, attempt_folder=own)
        with running(Pausing(info)), suppress(Interrupted):
            paused = run(source, **options)
            break
        assert has_checkpoint(folder)
    assert attempt > 1 and paused.intermediate_values == twin.intermediate_values


def test_a_retry_gets_the_failed_trials_files_on_a_mount_without_chmod(tmp_path, monkeypatch):
    failed, folder = tmp_path / "failed", tmp_path / "trial"
    (failed / "files/saved").mkdir(parents=True)
    (failed / "files/saved/7.pt").write_text("epoch 8 acc=3")
    (failed / "files/last.pt").symlink_to("saved/7.pt")
    own = begin_attempt(folder, 1)
    info = TrialInfo(
        number=1, root=tmp_path, folder=folder, attempt_folder=own, resumes_from=failed
    )
    monkeypatch.setattr(os, "chmod", Mock(side_effect=PermissionError))
    with running(TrialContext(info)):
        assert run("print(open(sys.argv[1]).read())", resume="{dir}/last.pt").value == 3
    assert (folder / "files/last.pt").is_symlink()


HEADINGS = ["Epoch 1/3", "acc=1", "Epoch 2/3", "acc=2", "Epoch 3/3", "acc=3"]


@pytest.mark.parametrize(
    ("lines", "saved_at", "resumes"),
    [
        (HEADINGS, 150, True),
        (HEADINGS[1::2], 102, True),  # Just after the first report.
        (HEADINGS[1::2], 90, True),  # Before its validation.
        (HEADINGS[1::2], 150, False),  # After the first epoch, or after the second.
    ],
)
def test_a_resume_without_epochs_beside_the_reports_is_exact(tmp_path, lines, saved_at, resumes):
    """The first attempt has reported at the times 100 and 200, and saved after its first epoch."""
    folder, rest = tmp_path / "trial", lines[len(lines) // 3 :]
    (folder / "files").mkdir(parents=True)
    (folder / "files" / "last.pt").touch()
    os.utime(folder / "files" / "last.pt", (saved_at, saved_at))
    rows = [{"version": 2, "monitor": "acc"}]
    for n in (1, 2):
        heading = n if lines is HEADINGS else None
        rows.append({"value": -n, "heading": heading, "seconds": 100, "read_at": 100 * n})
    (folder / "reports.jsonl").write_text("\n".join(map(json.dumps, rows)))
    own = begin_attempt(folder, 2)
    info = TrialInfo(number=0, root=tmp_path, folder=folder, attempt_folder=own)
    source = f"print(*({rest} if sys.argv[2:] else {lines}), sep='\\n')"
    with running(TrialContext(info)):
        trial = run(source, "{dir}", resume="{dir}/last.pt")
    assert trial.intermediate_values == {1: -1 if resumes else 1, 2: 2, 3: 3}


@pytest.mark.parametrize(("lines", "last"), [(HEADINGS, True), (HEADINGS[1::2], False)])
def test_only_a_program_that_names_its_epochs_can_be_paused(lines, last, caplog):
    class Asking(TrialContext):
        def judge(self, result):
            seen.append(result.run.can_pause)
            return Decision.CONTINUE

    seen = []
    with running(Asking()):
        run(printing(*lines), resume=True)
    assert seen == [False, last, last]
    assert caplog.text.count("never paused") == (not last)


def test_the_log_has_none_of_the_users_arguments_even_if_one_is_filled_in(monkeypatch, capfd):
    monkeypatch.setattr(secrets, "_arguments", ["--user", "private", "{dir}"])
    run("print('acc=1')", *secrets._arguments)
    assert "program.py ARGS\n" in capfd.readouterr().err


def test_the_program_is_not_given_the_databases_password(monkeypatch):
    monkeypatch.setattr(url, "_remembered", set())
    monkeypatch.setattr(secrets, "_known", {})
    study_url = "postgresql://me:Sup3r%20S3cret@127.0.0.1/yard"
    for text in (study_url, "mysql://me@127.0.0.1/yard"):
        url.remember_secrets(make_url(text))
    hidden = {"TRIALYARD_STORAGE": study_url, "DB": study_url, "DB_PASSWORD": "Sup3r S3cret"}
    kept = {"DATA_URL": "postgresql://me:other@127.0.0.1/data", "PGPASSWORD": "other"}
    for name, value in (hidden | kept | {"MYSQL_PWD": "x"}).items():
        monkeypatch.setenv(name, value)
    run("json.dump(dict(os.environ), open('env', 'w')); print('acc=1')")
    given = json.loads(Path("env").read_text())
    assert {name: given[name] for name in (*hidden, *kept, "MYSQL_PWD") if name in given} == kept


def test_a_last_line_with_more_digits_is_no_new_report(caplog):
    trial = run(printing("epoch 1 acc 0.5", "epoch 2 acc 0.9531", "final acc 0.953125"))
    assert trial.intermediate_values == {1: 0.5, 2: 0.9531} and "Warning" not in caplog.text


class PausingAfterTwo(TrialContext):
    stopped = None

    def judge(self, result):
        is_on = result.run.can_pause and not self.stopped
        return Decision.PAUSE if result.run.done == 2 and is_on else Decision.CONTINUE

    def stop_pausing(self, reason):
        PausingAfterTwo.stopped = reason


def run_with_a_pause(root, source, *words, **options):
    PausingAfterTwo.stopped, folder = None, root / "trial"
    for attempt in range(1, 5):
        own = begin_attempt(folder, attempt)
        info = TrialInfo(number=0, root=root, folder=folder, attempt_folder=own)
        with running(PausingAfterTwo(info)), suppress(Interrupted):
            return run(source, *words, **{"resume": "--resume last.pt"} | options)
    raise AssertionError("It never ends.")


RESUMING = """
done, best = json.load(open("last.pt")) if "last.pt" in sys.argv else 0, 0
for epoch in {epochs}:
    done += 1
    if (value := {value}) > best:
        json.dump(best := value, open("best.pt", "w"))
    json.dump(done, open("last.pt", "w"))
    print("epoch", epoch, "acc", value)
    time.sleep(0.2)
"""


@pytest.mark.slow
@pytest.mark.parametrize("resume", ["--resume last.pt", True])
def test_a_program_that_counts_from_one_when_it_resumes_gets_no_extra_epochs(tmp_path, resume):
    source = RESUMING.format(epochs="range(1, 4)", value="done")
    source = f"import os\nsys.argv += os.listdir() if {resume is True} else []{source}"
    trial = run_with_a_pause(tmp_path, source, cwd="{dir}", resume=resume)
    assert trial.intermediate_values == {1: 1, 2: 2, 3: 3}
    assert "counts its epochs" in PausingAfterTwo.stopped


@pytest.mark.slow
def test_a_program_that_forgets_its_best_value_keeps_its_best_weights(tmp_path):
    source = RESUMING.format(epochs="range(done + 1, 5)", value="9 - done")
    trial = run_with_a_pause(tmp_path, source, cwd="{dir}", weights="best.pt")
    assert (tmp_path / "trial/attempt-2").is_dir()
    assert (trial.value, (tmp_path / "trial/files/best.pt").read_text()) == (8, "8")


@pytest.mark.slow
def test_a_program_that_saves_outside_its_folder_is_not_paused(tmp_path):
    source = RESUMING.format(epochs="range(done + 1, 4)", value="done")
    source = f"open(sys.argv[1] + '/log', 'w').close(){source}"
    assert run_with_a_pause(tmp_path, source, "{dir}").value == 3
    assert "outside {dir}" in PausingAfterTwo.stopped
