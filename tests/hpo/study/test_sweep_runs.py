"""A sweep under ``trialyard run``, with real processes and signals."""

import csv
import json
import os
import signal
import sys
import textwrap
from pathlib import Path

import pytest
from objectives import HOLD
from yard import is_gone, wait_until

# Five epochs. It saves after each even one and on SIGTERM, and can be held before each.
PROGRAM = (
    HOLD
    + """
import argparse, json, signal, subprocess, sys, time

parser = argparse.ArgumentParser()
for name in ("--x", "--out", "--resume", "--seed"):
    parser.add_argument(name)
args = parser.parse_args()
out, style = pathlib.Path(args.out), os.environ.get("STYLE", "")
with open("starts", "a") as file:
    print(json.dumps([args.out, bool(args.resume), os.listdir(out), args.seed]), file=file)
done = int(pathlib.Path(args.resume).read_text()) if args.resume else 0

def save_and_exit(*_):
    (out / "last.pt").write_text(str(done))
    sys.exit(0)

signal.signal(signal.SIGTERM, save_and_exit)
if style == "family":
    subprocess.run(["sh", "-c", "setsid sleep 600 & sleep 600 &"])
(out / "best.pt").write_text(args.x)
for epoch in range(done + 1, 6):
    hold(f"epoch-{epoch}")
    if style == "no epoch":  # Only the time of its checkpoint shows where it resumes.
        time.sleep(0.4)
    if os.path.exists(f"fail-{epoch}"):
        sys.exit("It broke.")
    done, value = epoch, float(args.x) + epoch + (0.5 if args.resume else 0)
    if style == "csv":
        with open(out / "log.csv", "a") as file:
            print(f"{'' if file.tell() else 'epoch,acc' + chr(10)}{epoch},{value}", file=file)
    else:
        named = "" if style == "no epoch" else f"epoch {epoch - 1}"
        print(named, f"acc={value}", sep=chr(10) if style == "heading" else " ")
    if epoch % 2 == 0:
        (out / "last.pt").write_text(str(epoch))
"""
)
RESUME = "resume: --resume {dir}/last.pt"
RESUMED_AFTER_2 = {1: 1, 2: 2, 3: 3.5, 4: 4.5, 5: 5.5}


def sweep(yard, *more, x="[0]"):
    yard.write("train.py", PROGRAM)
    lines = [
        f"command: {sys.executable} -S train.py --x {{x}} --out {{dir}} --seed {{seed}}",
        *("monitor: acc", "direction: maximize", f"parameters: {{x: {x}}}", *more),
    ]
    yard.write("sweep.yaml", "\n".join(lines))


def start(yard, *more, style=""):
    options = ("--trials=1", "--no-tensorboard", *more)
    return yard.start("run", "sweep.yaml", *options, env={"STYLE": style})


def starts(yard):
    return [json.loads(line) for line in (yard.dir / "starts").read_text().splitlines()]


def reported(yard, epochs):
    wait_until(lambda: [len(t.intermediate_values) for t in yard.trials()] == [epochs])


def test_keep_best_governs_the_weights_and_replay_has_the_seed(yard):
    sweep(yard, "weights: best.pt", x="{low: 0.0, high: 1}")
    yard("run", "sweep.yaml", "--trials=3", "--keep-best=1", "--pruner=none")
    best = yard.json("best")
    assert best["checkpoint"] == f"{best['dir']}/files/best.pt"
    assert float(Path(best["checkpoint"]).read_text()) == best["params"]["x"]
    folders = [Path(folder) for folder, *_ in starts(yard)]
    assert sum((folder / "best.pt").exists() for folder in folders) == 1
    assert all((folder / "last.pt").exists() for folder in folders)

    trial = yard.trials()[1]
    assert "epoch 4 acc=" in (yard.folder(trial) / "output.log").read_text()
    assert f"Trial 1: {trial.value!r} " in yard("replay", "sweep.yaml", 1).out
    assert starts(yard)[1][3] == starts(yard)[3][3] == str(trial.user_attrs["yard:seed"])


def test_confirm_runs_the_stored_program_after_an_edit(yard):
    program = """
        import pathlib, sys, lib
        beside = pathlib.Path(__file__).with_name("data").read_text()
        print("acc", int(beside) + lib.SHIFT + int(open(sys.argv[1]).read()) + 0)
    """
    files = {"train.py": textwrap.dedent(program), "lib.py": "SHIFT = 0", "a.ini": "0"}
    command = f"command: {sys.executable} -S train.py {{x}} {{dir}}"
    files["sweep.yaml"] = f"{command}\nmonitor: acc\nparameters: {{x: [a.ini]}}"
    for name, text in (files | {"data": "7"}).items():
        yard.write(name, text)
    start(yard, "--direction=maximize").finish()
    for name, text in files.items():
        yard.write(name, text.replace(" 0", " 100").replace(": acc", ": other"))
    yard.write("a.ini", "100")
    assert yard.json("confirm", "--seeds=1")[0]["values"] == [7]


def test_replay_gives_the_program_its_inputs_as_they_were(yard):
    (yard.dir / "parts").mkdir()
    inputs = ["settings.ini", "parts/shift.py"]
    for name in inputs:
        yard.write(name, "1")
    yard.write("train.py", f"print('acc', sum(int(open(name).read()) for name in {inputs}))")
    command = f"command: {sys.executable} train.py {{x}}\ncwd: '{{dir}}'\nmonitor: acc"
    yard.write("sweep.yaml", f"{command}\ninputs: [settings.ini, parts]\nparameters: {{x: [1]}}")
    start(yard, "--direction=maximize").finish()
    for name in inputs:
        yard.write(name, "100")
    assert "2.0 (in the study: 2.0)" in yard("replay").out


def test_an_edited_input_is_refused_but_not_one_that_the_trials_update(yard):
    (yard.dir / "conf").mkdir()
    for name in ("cache.json", "data.json", "conf/net.yaml"):
        yard.write(name, "1")
    yard.write("train.py", "open('cache.json', 'a').write('1'); print('acc 1')")
    command = f"command: {sys.executable} train.py {{x}}\ncwd: '{{dir}}'\nmonitor: acc"
    inputs = "inputs: [cache.json, data.json, conf]"
    yard.write("sweep.yaml", f"{command}\n{inputs}\nparameters: {{x: [1, 2, 3]}}")
    run = ("run", "sweep.yaml", "--direction=maximize", "--trials")
    yard(*run, 1), yard(*run, 2)
    yard.write("data.json", "2"), yard.write("conf/net.yaml", "2")
    refused = yard(*run, 3, code=2).err
    assert ("data.json" in refused, "net.yaml" in refused, "cache" in refused) == (1, 1, 0)


@pytest.mark.parametrize(("words", "code"), [("-m train", 2), ("train.py -m train", 0)])
def test_replay_after_an_edit_is_refused_only_where_python_would_load_the_edit(yard, words, code):
    yard.write("train.py", "print('acc 1')")
    command = f"command: {sys.executable} {words} {{x}}"
    yard.write("sweep.yaml", f"{command}\nmonitor: acc\nparameters: {{x: [1]}}")
    start(yard, "--direction=maximize").finish()
    yard.write("train.py", "print('acc 2')")
    assert ("-m can't run" in yard("replay", code=code).err) == bool(code)


def test_what_a_shell_script_runs_and_what_settings_inherit_count_as_code(yard):
    files = {
        "run.sh": f"{sys.executable} train.py",
        "train.py": "print('acc 1')",
        "exp.yaml": "base: conf/base.yaml",
        "conf/base.yaml": "width: 1",
    }
    for name, text in files.items():
        os.utime(yard.write(name, text), (0, 0))
    yard.write(
        "sweep.yaml", "command: sh run.sh exp.yaml {x}\nmonitor: acc\nparameters: {x: [1, 2]}"
    )
    yard("run", "sweep.yaml", "--direction=maximize", "--trials", 1)
    yard.write("conf/base.yaml", "width: 2")
    assert "conf/base.yaml. Put that back" in yard("confirm", code=2).err
    yard.write("train.py", "print('acc 2')")
    assert "train.py, conf/base.yaml." in yard("run", "sweep.yaml", "--trials", 2, code=2).err
    assert "a shell script can't run" in yard("replay", code=2).err


def test_the_data_and_the_key_that_a_command_names_are_not_handed_on(yard):
    yard.write("train.py", "import sys; print('acc', len(open(sys.argv[1]).read()))")
    for name in ("gcp-key.json", "rows.csv"):
        os.utime(yard.write(name, "private"), (0, 0))
    command = f"command: {sys.executable} train.py gcp-key.json rows.csv {{dir}} {{x}}"
    yard.write("sweep.yaml", f"{command}\nmonitor: acc\nparameters: {{x: [1, 2]}}")
    yard("run", "sweep.yaml", "--direction=maximize", "--trials", 1)
    yard("best", "--out", "winner")
    names = {path.name for folder in ("runs", "winner") for path in (yard.dir / folder).rglob("*")}
    assert "train.py" in names and not names & {"gcp-key.json", "rows.csv"}
    yard.write("rows.csv", "more")
    assert "rows.csv" in yard("run", "sweep.yaml", "--trials", 2, code=2).err


def test_a_bad_file_makes_no_study(yard):
    sweep(yard, "patiense: 3")
    assert "sweep.yaml, line 5: " in yard("run", "sweep.yaml", code=2).err
    assert not (yard.dir / "runs").exists()


@pytest.mark.parametrize("style", ["family", "csv", "heading", "no epoch"])
def test_a_killed_study_leaves_no_process_and_resumes_with_each_epoch_once(yard, style):
    sweep(yard, RESUME, "source: log.csv" if style == "csv" else "")
    yard.hold("epoch-2"), yard.hold("epoch-3"), yard.hold("epoch-4")
    first = start(yard, style=style)
    for epoch in (2, 3):  # So that the epochs lie apart in time, as real ones do.
        reported(yard, epoch - 1)
        yard.held(f"epoch-{epoch}")
        yard.release(f"epoch-{epoch}")
    guard = yard.held("epoch-4").parent()
    reported(yard, 3)
    family = first.descendants()
    assert len(guard.children()) == (3 if style == "family" else 1)
    first.kill()
    wait_until(lambda: all(map(is_gone, family)))

    yard.release("epoch-4")
    start(yard, style=style).finish()
    (trial,) = yard.trials()
    assert trial.intermediate_values == RESUMED_AFTER_2
    assert [(folder, resumed) for folder, resumed, *_ in starts(yard)] == [
        (str(yard.folder(trial) / "files"), resumed) for resumed in (False, True)
    ]
    assert len((yard.folder(trial) / "epochs.csv").read_text().splitlines()) == 1 + 5


def test_reports_that_a_killed_worker_had_not_read_are_not_lost(yard):
    sweep(yard, RESUME)
    objective = """
        import sys, trialyard

        class Slow(trialyard.Observer):
            def on_epoch(self, progress):
                hold("worker")

        def objective(trial):
            command = [sys.executable, "train.py", "--x=0", "--out={dir}"]
            resume = "--resume {dir}/last.pt"
            return trialyard.run_command(
                trial, command, monitor="acc", resume=resume, observers=[Slow()]
            )
    """
    yard.write("tune.py", HOLD + textwrap.dedent(objective))
    yard.hold("worker"), yard.hold("epoch-2"), yard.hold("epoch-5")
    command = yard.start("run", "tune.py", "--direction=maximize", "--trials=1")
    worker = yard.held("worker")
    yard.release("epoch-2")
    program = yard.held("epoch-5")
    worker.kill()
    wait_until(lambda: is_gone(program))
    yard.release("worker"), yard.release("epoch-5")
    command.finish()
    assert yard.trials()[0].intermediate_values == {1: 1, 2: 2, 3: 3, 4: 4, 5: 5.5}


def test_ctrl_z_suspends_the_program_and_sigterm_lets_it_save(yard):
    sweep(yard, RESUME)
    yard.hold("epoch-4")
    first = start(yard, style="family")
    program = yard.held("epoch-4")
    family = program.parent().children()
    for number, is_stopped in ((signal.SIGTSTP, True), (signal.SIGCONT, False)):
        first.send_signal(number)
        wait_until(lambda s=is_stopped: all((p.status() == "stopped") == s for p in family))
    first.terminate()
    first.finish(128 + signal.SIGTERM)
    assert all(map(is_gone, family))
    assert yard.trials()[0].state.name == "WAITING"  # Although the program exited with 0.
    yard.release("epoch-4")
    start(yard).finish()
    assert yard.trials()[0].intermediate_values == {1: 1, 2: 2, 3: 3, 4: 4.5, 5: 5.5}


@pytest.mark.parametrize(("resume", "epoch"), [("", 4), (RESUME, 2)])
def test_without_a_checkpoint_to_name_it_starts_again_in_an_empty_folder(yard, resume, epoch):
    sweep(yard, resume)
    yard.hold(f"epoch-{epoch}")
    command = start(yard)
    program = yard.held(f"epoch-{epoch}")
    program.parent().parent().kill()  # The worker.
    wait_until(lambda: is_gone(program))
    yard.release(f"epoch-{epoch}")
    command.finish()
    assert starts(yard)[1][1:3] == [False, []]
    assert yard.trials()[0].intermediate_values == {n: n for n in range(1, 6)}


def test_a_program_that_is_killed_alone_resumes(yard):
    sweep(yard, RESUME)
    yard.hold("epoch-4")
    command = start(yard)
    yard.held("epoch-4").kill()
    yard.release("epoch-4")
    command.finish()
    assert [trial.intermediate_values for trial in yard.trials()] == [RESUMED_AFTER_2]


def test_a_trainer_that_outlives_its_killed_guard_is_ended_by_the_next_attempt(yard):
    sweep(yard)
    yard.write("wrapper.sh", '"$@"\necho done')
    text = (yard.dir / "sweep.yaml").read_text()
    yard.write("sweep.yaml", text.replace("command:", "command: sh wrapper.sh"))
    yard.hold("epoch-3")
    first = start(yard)
    trainer = yard.held("epoch-3")
    ours = [p for p in first.descendants() if p not in (trainer, trainer.parent())]
    for number in (signal.SIGSTOP, signal.SIGKILL):  # So that none of them can clean up.
        for process in (first, *ours):
            process.send_signal(number)
    first.finish(None)
    assert not is_gone(trainer)
    yard.hold("epoch-3")
    second = start(yard)
    assert yard.held("epoch-3") != trainer and is_gone(trainer)
    yard.release("epoch-3")
    second.finish()


# It writes ./checkpoint.pt slowly and in place, reads ./data, and takes its layers as words.
IN_ITS_FOLDER = """
import os, sys, time

x, *layers = map(float, [word for word in sys.argv[1:] if word != "--resume"])
done = int(open("checkpoint.pt").read()) if os.path.exists("checkpoint.pt") else 0
assert bool(done) == ("--resume" in sys.argv)
for epoch in range(done + 1, int(open("data/epochs").read()) + 1):
    time.sleep(0.02)
    print(f"epoch {epoch} loss={x + 1 / epoch} width={sum(layers)}")
    with open("checkpoint.pt", "w") as file:
        time.sleep(0.02)
        file.write(str(epoch))
"""


def test_trials_in_their_own_folders_pause_and_have_the_curves_of_unpaused_ones(yard):
    yard.write("train.py", IN_ITS_FOLDER), yard.write("data/epochs", "9")
    yard.write("checkpoint.pt", "7")
    lines = [
        f"command: {sys.executable} -S train.py {{x}} {{layers}}",
        *("monitor: loss", "direction: minimize", "epochs: 9", "record: [width]"),
        *('cwd: "{dir}"', "inputs: [data]", "resume: --resume"),
        "parameters: {x: {low: 0.0, high: 0.3}, layers: [[64], [64, 32]]}",
    ]
    yard.write("sweep.yaml", "\n".join(lines))
    options = ("--total-epochs=45", "--workers=4", "--pause", "--no-tensorboard")
    assert "Warning" not in yard("run", "sweep.yaml", *options).err
    trials = yard.trials()
    assert any("yard:paused_at" in trial.system_attrs for trial in trials)
    for trial in trials:
        curve, x = trial.intermediate_values, trial.params["x"]
        assert trial.state.name != "FAIL"
        assert curve == {epoch: x + 1 / epoch for epoch in range(1, len(curve) + 1)}
        with (yard.folder(trial) / "epochs.csv").open() as file:
            assert {float(row["width"]) for row in csv.DictReader(file)} == {
                sum(trial.params["layers"])
            }
    assert (yard.dir / "checkpoint.pt").read_text() == "7"


def test_a_failed_trial_is_retried_from_its_checkpoint(yard):
    sweep(yard, RESUME)
    broken = yard.write("fail-4", "")
    assert "Traceback" not in start(yard, "--max-failures=1").finish(1).err
    assert yard.trials()[0].user_attrs["yard:error"].endswith("It broke.")
    broken.unlink()
    yard("retry", 0, "--resume")
    start(yard).finish()
    assert yard.trials()[1].intermediate_values == RESUMED_AFTER_2


def test_a_timeout_ends_all_that_the_program_started(yard):
    sweep(yard)
    yard.hold("epoch-2")
    command = start(yard, "--trial-timeout=3s", "--max-failures=1", style="family")
    family = yard.held("epoch-2").parent().children()
    command.finish(1)
    wait_until(lambda: all(map(is_gone, family)))
    assert (len(family), yard.trials()[0].user_attrs["yard:outcome"]) == (3, "timeout")


def test_the_worker_never_imports_torch(yard):
    sweep(yard, RESUME, "weights: best.pt")
    yard.hold("epoch-3")
    yard.start("run", "sweep.yaml", "--trials=1")
    worker = yard.held("epoch-3").parent().parent()
    reported(yard, 2)
    libraries = " ".join(mapped.path for mapped in worker.memory_maps())
    assert "numpy" in libraries and "libtorch" not in libraries


def test_torchrun_with_a_port_of_its_own(yard):
    yard.write(
        "ranks.py",
        HOLD
        + """
print("epoch 1 acc", os.environ["MASTER_PORT"] + "\\n", end="")
hold("rank-" + os.environ["RANK"])
""",
    )
    torchrun = f"{sys.executable} -m torch.distributed.run --nproc-per-node 2"
    command = f"{torchrun} --master-addr 127.0.0.1 --master-port {{port}} ranks.py {{x}}"
    yard.write("sweep.yaml", f"command: {command}\nmonitor: acc\nparameters: {{x: [1]}}")
    yard.hold("rank-0"), yard.hold("rank-1")
    first = start(yard, "--direction=maximize")
    ranks = [yard.held("rank-0"), yard.held("rank-1")]
    reported(yard, 1)
    port = yard.trials()[0].intermediate_values[1]
    assert str(int(port)) in ranks[0].parent().cmdline()
    assert os.getsid(ranks[0].pid) != os.getsid(ranks[1].pid)
    first.kill()
    wait_until(lambda: all(map(is_gone, ranks)))


def test_choices_that_no_longer_fit_the_study_cost_one_trial_and_a_new_monitor_none(yard):
    sweep(yard)
    yard("run", "sweep.yaml", "--trials", 1)
    text = (yard.dir / "sweep.yaml").read_text()
    for old, new, message, trials in (
        ("acc", "epoch", "sweep.yaml", 1),
        ("[0]", "[0, 1]", "'x'", 2),
    ):
        yard.write("sweep.yaml", text.replace(old, new))
        said = yard("run", "sweep.yaml", "--trials", 5, code=2).err
        assert message in said and "--study" in said and "Traceback" not in said
        assert len(yard.trials()) == trials


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [(": acc", ": ac", "no line with 'ac'"), ("best.pt", "bets.pt", "no file 'bets.pt'")],
)
def test_a_mistyped_monitor_or_weights_costs_one_trial(yard, old, new, said):
    sweep(yard, "weights: best.pt")
    yard.write("sweep.yaml", (yard.dir / "sweep.yaml").read_text().replace(old, new))
    assert said in yard("run", "sweep.yaml", "--trials", 5, code=2).err
    assert len(yard.trials()) == 1
