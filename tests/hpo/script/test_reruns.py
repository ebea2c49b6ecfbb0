"""What a script does before ``optimize`` happens again at a resume, and must do no harm then."""

import json
import os
import signal
import sys
import textwrap

import optuna
import pytest
from objectives import HOLD
from yard import is_gone, wait_until

SCRIPT = (
    HOLD
    + """
import numpy, optuna, shutil

shutil.rmtree("runs", ignore_errors=True)
os.makedirs("scratch/old", exist_ok=True)
shutil.rmtree("scratch/old", ignore_errors=True)
split = numpy.random.rand()
results = open("results.txt", "a")

def objective(trial):
    hold("all")
    results.write(f"{trial.number}\\n")
    return split

optuna.create_study().optimize(objective, n_trials=6)
results.close()
"""
)


def test_workers_share_one_split_keep_the_study_and_lose_no_buffered_line(yard):
    yard.write("tune.py", SCRIPT)
    yard.hold("all")
    run = yard.start("run", "tune.py", "--workers", 2)
    yard.held("all")
    wait_until(lambda: len(yard.trials()) == 2)
    yard.release("all")
    run.finish()
    (value,) = {trial.value for trial in yard.trials()}
    assert sorted(map(int, (yard.dir / "results.txt").read_text().split())) == list(range(6))
    assert not (yard.dir / "scratch/old").exists()
    assert f": {value!r} (in the study: {value!r})" in yard("replay", "tune.py").out


def test_a_cached_split_is_the_same_in_a_later_run_a_replay_and_a_confirmation(yard):
    script = """
        import functools, numpy, optuna, random
        own = random.Random(0)
        @functools.cache
        def split():
            return random.random() + own.random() + numpy.random.default_rng().random()
        def objective(trial):
            return split()
        (study := optuna.create_study()).optimize(objective)
        print(len({split(), *(trial.value for trial in study.trials)}))
    """
    yard.write("tune.py", script)
    for trials, workers in ((2, 1), (5, 2)):
        assert yard("run", "tune.py", "--trials", trials, "--workers", workers).out == "1\n"
    (value,) = {trial.value for trial in yard.trials()}
    assert f": {value!r} (in the study: {value!r})" in yard("replay", 4).out
    yard("confirm", "--top", 1, "--seeds", 2)
    names = optuna.get_all_study_names(f"sqlite:///{yard.dir}/runs/studies.db")
    assert {trial.value for name in names for trial in yard.trials(name)} == {value}
    assert len(names) == 2


def test_cached_functions_of_one_name_differ_and_one_in_a_partial_is_still_one(yard):
    script = """
        import functools, optuna, random
        def make():
            return functools.cache(lambda: random.random())
        first, second = make(), make()
        bound = functools.partial(first)
        (study := optuna.create_study()).optimize(
            lambda trial: (first() == bound()) + 2 * (first() != second()), n_trials=4
        )
        print({trial.value for trial in study.trials})
    """
    yard.write("tune.py", script)
    assert yard("run", "tune.py", "--workers", 2).out == "{3.0}\n"


@pytest.mark.parametrize("has_thread", [False, True])
def test_a_cached_method_draws_one_split_for_each_object(yard, has_thread):
    script = f"""
        import dataclasses, functools, optuna, random, threading
        if {has_thread}: threading.Thread(target=threading.Event().wait, daemon=True).start()
        @dataclasses.dataclass(frozen=True)
        class Sizes:
            val: float
        class Data:
            @functools.cache
            def split(self, sizes):
                return random.random()
        first, second = Data(), Data()
        def objective(trial):
            return first.split(Sizes(0.2)) - second.split(Sizes(0.2))
        (study := optuna.create_study()).optimize(objective, n_trials=4)
        print(len({{0, objective(None), *(trial.value for trial in study.trials)}}))
    """
    yard.write("tune.py", script)
    for trials in (4, 6):
        run = yard("run", "tune.py", "--workers", 2, "--trials", trials)
        assert (run.out, "one at a time" in run.err) == ("2\n", False)


def test_other_objects_and_classes_draw_other_splits(yard):
    script = """
        import dataclasses, functools, optuna, random
        Train, Val = (dataclasses.make_dataclass(name, [], frozen=True) for name in "TV")
        class Data:
            @functools.cache
            def split(self, part):
                return random.random()
        found = set()
        for repeat in range(2):
            data, study = Data(), optuna.create_study()
            study.optimize(lambda trial: data.split(Train()) - data.split(Val()), n_trials=2)
            found |= {trial.value for trial in study.trials}
        print(len(found - {0}))
    """
    yard.write("tune.py", script)
    assert yard("run", "tune.py", "--workers", 2).out == "2\n"


def test_fresh_processes_get_a_cached_function_and_draw_one_split(yard):
    script = """
        import functools, optuna, os, random, threading
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        @functools.cache
        def split(depth):
            return random.random() + (depth and split(depth - 1))
        def objective(trial):
            trial.set_user_attr("process", os.getpid())
            return split(2)
        (study := optuna.create_study()).optimize(objective, n_trials=4)
        print(len({split(2), *(trial.value for trial in study.trials)}))
        print(os.getpid() in [trial.user_attrs["process"] for trial in study.trials])
    """
    yard.write("tune.py", script)
    assert yard("run", "tune.py", "--workers", 2).out == "1\nFalse\n"


def test_studies_share_a_cached_split_until_the_script_clears_it(yard):
    script = """
        import functools, optuna, random
        @functools.cache
        def split():
            return random.random()
        found = []
        for clears in (False, True, False):
            (study := optuna.create_study()).optimize(lambda trial: split(), n_trials=2)
            found += {trial.value for trial in study.trials}
            if clears: split.cache_clear()
        print([found.index(each) for each in found])
    """
    yard.write("tune.py", script)
    assert yard("run", "tune.py", "--workers", 2).out == "[0, 0, 2]\n"


def test_a_budget_given_by_flag_goes_on_overriding_the_script(yard):
    yard.write("tune.py", SCRIPT)
    yard("run", "tune.py", "--trials", 2)
    assert "has all its trials" in yard("run", "tune.py", "--study", "tune").err
    assert len(yard.trials()) == 2


def stopped_at(yard, point, *words, how=signal.SIGTERM):
    yard.hold(point)
    run = yard.start("run", "tune.py", *words)
    process = yard.held(point)
    run.send_signal(how)
    wait_until(lambda: "Stopping" in run.err or not process.is_running())
    yard.release(point)
    return run.finish(None)


STAGES = """
import optuna, numpy, random, sys
os.system("rm -rf models; mkdir models")
rows = open("rows.csv", "w"); print("header", file=rows)
drawn = [random.random(), numpy.random.default_rng().random(), *{"a", "b", "c", "d"}]
best = float("inf")

for stage in range(2):
    def objective(trial):
        global best
        hold(f"{stage}-{trial.number}")
        trial.set_user_attr("drawn", drawn)
        value = trial.suggest_int("n", 1, 1) + trial.number - stage
        best = min(best, value)
        pathlib.Path(f"models/{stage}-{trial.number}").write_text("weights")
        print(stage, trial.number, file=rows)
        return value
    optuna.create_study().optimize(objective, n_trials=2)
rows.close()
print(best, len(os.listdir("models")), open("rows.csv").read().split("\\n"))
"""
AT_THE_END = "0 4 ['header', '0 0', '0 1', '1 0', '1 1', '']\n"


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_resumed_loop_of_studies_ends_as_an_undisturbed_one_and_the_next_run_is_new(yard, how):
    yard.write("tune.py", HOLD + STAGES)
    stopped_at(yard, "1-1", how=how)
    assert yard("run", "tune.py").out == AT_THE_END
    draws = {str(t.user_attrs["drawn"]) for name in ("tune", "tune-2") for t in yard.trials(name)}
    assert len(draws) == 1

    again = yard("run", "tune.py")
    assert (again.out, "--study tune" in again.err) == (AT_THE_END, True)
    assert str(yard.trials("tune-4")[0].user_attrs["drawn"]) not in draws
    assert yard.json("status")["study"] == "tune-4"


SKIPPING = """
import optuna
for name, offset in {"linear": 0, "forest": 100}.items():
    if not os.path.exists(name):
        def objective(trial, model=complex(offset)):  # No fingerprint shows which model it is.
            hold(f"{model.real:.0f}-{trial.number}")
            return model.real
        study = optuna.create_study()
        study.optimize(objective, n_trials=2)
        pathlib.Path(name).write_text(f"{study.best_value} {study.trials[0].datetime_start}")
"""


@pytest.mark.parametrize("flags", [(), ("--study", "both")])
def test_a_rerun_that_skips_a_finished_study_goes_on_with_the_next(yard, flags):
    yard.write("tune.py", HOLD + SKIPPING)
    stopped_at(yard, "100-1", *flags)
    began = yard.trials("both-2" if flags else "tune-2")[0].datetime_start
    yard("run", "tune.py", *flags)
    assert (yard.dir / "forest").read_text() == f"100.0 {began}"


def test_a_script_reads_its_stored_study_and_a_callback_can_copy_it(yard):
    script = """
        import optuna, shutil
        study = optuna.create_study(study_name="s", storage="sqlite:///s.db", load_if_exists=True)
        before = study.best_value if len(study.trials) else 2.0
        back_up = lambda *_: shutil.copy("s.db", "copy.db")
        study.optimize(lambda trial: before / 2, callbacks=[back_up])
    """
    yard.write("tune.py", script)
    for trials in (1, 2):
        yard("run", "tune.py", "--trials", trials)
    copy = optuna.load_study(study_name="s", storage=f"sqlite:///{yard.dir}/copy.db")
    assert [trial.value for trial in copy.trials] == [1.0, 0.5]


def test_a_raised_budget_mixes_in_no_other_settings_or_data_and_a_new_range_is_run(yard):
    script = """
        import json, optuna, sys
        settings = json.load(open("settings.json"))
        def objective(trial):
            data = json.load(open("data.json"))
            return trial.suggest_int("n", 0, 0) + data + settings["out_channels"]
        study = optuna.create_study()
        study.optimize(objective, n_trials=settings["trials"])
        print(*{trial.value for trial in study.trials})
        sys.exit(settings["trials"] == 3)
    """
    yard.write("tune.py", script)
    for trials, (channels, data) in enumerate([(1, 10), (2, 10), (2, 20)], 1):
        yard.write("settings.json", json.dumps({"trials": trials, "out_channels": channels}))
        yard.write("data.json", str(data))
        os.utime(yard.dir / "data.json", (data, data))
        assert yard("run", "tune.py", code=int(trials == 3)).out == f"{channels + data}.0\n"
    yard.write("tune.py", script.replace("0, 0", "100, 100"))
    assert yard("run", "tune.py", code=1).out == "122.0\n"


def test_a_crash_of_the_scripts_own_process_restarts_it_with_the_code_that_it_had(yard):
    yard.write("tune.py", HOLD + STAGES)
    yard.hold("1-1")
    run = yard.start("run", "tune.py")
    process = yard.held("1-1")
    yard.write("tune.py", "raise SystemExit('edited')")
    process.kill()
    yard.release("1-1")
    assert run.finish().out == AT_THE_END
    assert "Trial 1: 1.0 (in the study: 1.0)" in yard("replay", 1, "--study", "tune-2").out
    assert (yard.dir / "rows.csv").read_text().count("\n") == 5


def test_a_resume_keeps_the_folder_named_after_the_time_and_the_callbacks_log(yard):
    body = """
import optuna
os.mkdir(out := f"exp-{time.time_ns()}")
pathlib.Path("log").write_text("header ")
def note(study, trial):
    with open("log", "a") as log: log.write(str(trial.number))
def objective(trial):
    os.mkdir(f"{out}/{trial.number}")
    hold(trial.number)
    return trial.suggest_int("n", 0, 0)
optuna.create_study().optimize(objective, n_trials=3, callbacks=[note])
print(sorted(os.listdir(out)), open("log").read())
"""
    yard.write("tune.py", HOLD + body)
    stopped_at(yard, "1")
    assert yard("run", "tune.py").out == "['0', '1', '2'] header 012\n"


def test_the_code_between_two_calls_sees_and_queues_on_a_resume_what_it_did_before(yard):
    body = """
import optuna, shutil
shutil.rmtree("runs", ignore_errors=True); os.mkdir("runs")
study = optuna.create_study()
for stage in range(3):
    study.enqueue_trial({"n": len(study.trials)})
    study.optimize(lambda trial: hold(trial.number) or trial.suggest_int("n", 0, 9), n_trials=1)
print([trial.value for trial in study.trials])
"""
    yard.write("tune.py", HOLD + body)
    stopped_at(yard, "2")
    assert yard("run", "tune.py").out == "[0.0, 1.0, 2.0]\n"
    yard("replay", 0)
    assert len(yard.trials()) == 3


def test_a_finished_script_with_two_calls_queues_nothing_again_in_its_named_study(yard):
    body = """
import optuna
study = optuna.create_study(study_name="named")
for stage in range(2):
    study.enqueue_trial({"n": len(study.trials)})
    study.optimize(lambda trial: trial.suggest_int("n", 0, 9), n_trials=1)
print([trial.value for trial in study.trials])
"""
    yard.write("tune.py", body)
    assert [yard("run", "tune.py").out for _ in range(2)] == ["[0.0, 1.0]\n"] * 2


def test_a_study_flag_is_a_prefix_for_several_studies(yard):
    loop = "for name in ('svm', 'knn'): optuna.create_study(study_name=name).optimize(f, 1)"
    yard.write("tune.py", f"import optuna\nf = lambda trial: 0\n{loop}")
    yard("run", "tune.py", "--study", "knn")
    assert optuna.get_all_study_names(yard.url) == ["knn-svm", "knn"]


def test_a_variable_that_cannot_be_saved_refuses_the_resume(yard):
    body = """
import optuna
batches = (n for n in range(9))
def objective(trial):
    hold(trial.number)
    return next(batches) + trial.suggest_int("n", 0, 0)
optuna.create_study().optimize(objective, n_trials=3)
"""
    yard.write("tune.py", HOLD + body)
    stopped_at(yard, "1")
    assert "`batches`" in yard("run", "tune.py", code=2).err


def test_a_program_that_a_trial_started_ends_with_a_killed_supervisor(yard):
    yard.write("child.py", HOLD + "hold('child')")
    call = "subprocess.run([sys.executable, 'child.py']).returncode"
    yard.write("tune.py", f"import subprocess, sys\nobjective = lambda trial: {call}")
    yard.hold("child")
    run = yard.start("run", "tune.py", "--direction", "minimize")
    child = yard.held("child")
    run.kill()
    wait_until(lambda: is_gone(child), "the program to end")


def test_of_two_runners_with_dependent_trials_the_later_one_is_refused(yard):
    body = """
count = 0
def objective(trial):
    global count
    hold(trial.number)
    count += 1
    return count
"""
    yard.write("tune.py", HOLD + body)
    yard.hold("0")
    first = yard.start("run", "tune.py", "--direction", "minimize", "--trials", 3)
    yard.held("0")
    wait_until(lambda: yard.json("status")["workers"])
    assert "another runner is at work" in yard("run", "tune.py", code=2).err
    yard.release("0")
    first.finish()
    assert [trial.value for trial in yard.trials()] == [1, 2, 3]


def test_a_run_that_skips_optimize_is_sent_to_python(yard):
    script = """
        import optuna, sys
        study = optuna.create_study(study_name="a", storage="sqlite:///s.db", load_if_exists=True)
        if sys.argv[1:]:
            study.optimize(lambda trial: trial.suggest_int("n", 1, 1), n_trials=1)
        print(study.best_params)
    """
    yard.write("tune.py", script)
    yard("run", "tune.py", "--", "tune")
    assert "as for plots, with python" in yard("run", "tune.py", code=2).err
    assert yard("tune.py", program=[sys.executable]).out == "{'n': 1}\n"


def test_files_that_a_script_removes_before_it_tries_again_stay_removed(yard):
    script = """
        import optuna, os, shutil
        def objective(trial):
            open(f"saved/{trial.number}", "w").close()
            return 1 / trial.number
        os.mkdir("saved")
        try:
            (study := optuna.create_study()).optimize(objective, n_trials=1)
        except ZeroDivisionError:
            shutil.rmtree("saved")
            os.mkdir("saved")
            study.optimize(objective, n_trials=1)
        print("0" in os.listdir("saved"))
    """
    yard.write("tune.py", script)
    assert yard("run", "tune.py").out == "False\n"


def test_files_in_a_folder_that_a_failing_script_removes_are_there_for_its_resume(yard):
    script = """
        import optuna, os, shutil
        def objective(trial):
            open(f"saved/{trial.number}", "w").close()
            return trial.suggest_int("n", 0, 0)
        os.makedirs("saved", exist_ok=True)
        try:
            optuna.create_study().optimize(objective, n_trials=2)
            assert os.path.exists("mended")
            print(sorted(os.listdir("saved")))
        finally:
            shutil.rmtree("saved")
    """
    yard.write("tune.py", script)
    yard("run", "tune.py", code=1)
    yard.write("mended", "")
    assert yard("run", "tune.py").out == "['0', '1']\n"


def test_what_trials_wrote_in_a_temporary_folder_outlasts_a_stop_and_a_failure(yard):
    body = """
import optuna, tempfile
with tempfile.TemporaryDirectory(dir=".") as folder:
    (models := pathlib.Path(folder, "models")).mkdir()
    (models / "base").write_text("base")
    def objective(trial):
        hold(trial.number)
        (file := models / str(trial.number)).write_text((models / "base").read_text())
        trial.set_user_attr("file", str(file))
        return trial.suggest_int("n", 0, 0)
    (study := optuna.create_study()).optimize(objective, n_trials=3)
    assert os.path.exists("mended")
    print(sorted(os.listdir(f"{folder}/models")), open(study.trials[0].user_attrs["file"]).read())
"""
    yard.write("tune.py", HOLD + body)
    stopped_at(yard, "1")
    yard("run", "tune.py", code=1)
    yard.write("mended", "")
    assert yard("run", "tune.py").out == "['0', '1', '2', 'base'] base\n"
    assert not list(filter(os.path.exists, yard.dir.glob("tmp*")))


BEST_OF_EACH = """
import optuna, shutil
for name in ("mlp", "cnn"):
    best = float("inf")
    def objective(trial):
        global best
        hold(f"{name}-{trial.number}")
        if trial.number < best:
            best = trial.number
            pathlib.Path("best.pt").write_text(name)
        return trial.number
    optuna.create_study().optimize(objective, n_trials=3)
    shutil.copy("best.pt", f"{name}.pt")
print(open("mlp.pt").read(), open("cnn.pt").read())
"""


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_the_code_after_each_study_finds_that_studys_weights(yard, how):
    yard.write("tune.py", HOLD + BEST_OF_EACH)
    stopped_at(yard, "cnn-2", how=how)
    assert yard("run", "tune.py").out == "mlp cnn\n"
    yard("replay", 0, "--study", "tune-2")
    assert [(yard.dir / f"{n}.pt").read_text() for n in ("mlp", "best")] == ["mlp", "cnn"]


def test_a_raised_budget_gets_back_the_weights_that_the_script_has_moved(yard):
    script = """
        import optuna, os
        best = float("inf")
        def objective(trial):
            global best
            if trial.number < best:
                best = trial.number
                open("draft.pt", "w").close()
            return trial.number
        optuna.create_study().optimize(objective, n_trials=1)
        os.replace("draft.pt", "final.pt")
    """
    yard.write("tune.py", script)
    yard("run", "tune.py")
    yard("run", "tune.py", "--trials", 2)
    assert len(yard.trials("tune")) == 2


SHARED = """
import optuna
rows, best = [], 9
for name in ("a", "b"):
    def objective(trial):
        global best
        rows.append(f"{{name}}{{trial.number}}")
        {change}
        return 0
    optuna.create_study({named}).optimize(objective, n_trials=1)
print(sorted(rows), best)
"""


@pytest.mark.parametrize(
    ("named", "change", "best"),
    [("", "best -= 1", 5), ("study_name=name", "", 9), ("study_name=name", "best -= 1", None)],
)
def test_a_raised_budget_loses_nothing_of_what_two_studies_share(yard, named, change, best):
    yard.write("tune.py", SHARED.format(named=named, change=change))
    yard("run", "tune.py")
    done = yard("run", "tune.py", "--trials", 2, code=0 if best else 2)
    assert done.out == f"['a0', 'a1', 'b0', 'b1'] {best}\n" if best else "`best`" in done.err


def test_a_rerun_that_skips_a_fold_gives_none_anothers_study_of_the_same_name(yard):
    body = """
import optuna
for fold in range(3):
    if not os.path.exists(str(fold)):
        study, value = optuna.create_study(study_name="xgb"), complex(fold)
        study.optimize(lambda trial: hold(int(value.real)) or value.real, n_trials=1)
        pathlib.Path(str(fold)).write_text(f"{study.best_value:.0f}")
"""
    yard.write("tune.py", HOLD + body)
    yard.hold("1")
    run = yard.start("run", "tune.py")
    yard.held("1")
    run.kill()
    yard.release("1")
    yard("run", "tune.py")
    assert [(yard.dir / name).read_text() for name in "012"] == list("012")


def test_a_script_that_runs_what_is_left_of_a_total_gets_that_total(yard):
    script = """
        import optuna, os
        given = {"study_name": "s", "storage": "sqlite:///s.db"}
        study = (optuna.load_study if os.path.exists("s.db") else optuna.create_study)(**given)
        study.optimize(lambda trial: 0, n_trials=int(os.environ["TOTAL"]) - len(study.trials))
        print(len(study.trials))
    """
    yard.write("tune.py", script)
    assert [yard("run", "tune.py", env={"TOTAL": n}).out for n in "25"] == ["2\n", "5\n"]


def test_each_round_of_loading_running_and_pickling_adds_its_trials(yard):
    script = """
        import optuna, pickle
        study = optuna.create_study()
        for _ in range(2):
            study.optimize(lambda trial: 0, n_trials=2)
            study = pickle.loads(pickle.dumps(study))
        print(len(study.trials))
    """
    yard.write("tune.py", script)
    assert yard("run", "tune.py").out == "4\n"


@pytest.mark.parametrize("edited", ["run.py", "nets/small.py", "data/7", "tune.py"])
def test_a_raised_budget_mixes_in_nothing_that_trials_run_import_read_or_draw(yard, edited):
    script = """
        import glob, importlib, optuna, subprocess, sys
        def objective(trial):
            value = float(subprocess.check_output([sys.executable, "run.py"]))
            value += importlib.import_module("nets." + "small".lower()).SIZE
            return value + float(open(*glob.glob("data/*")).read()) + trial.suggest_int("n", 1, 1)
        (study := optuna.create_study()).optimize(objective)
        print(study.best_value)
    """
    files = {"run.py": "print(1)", "nets/small.py": "SIZE = 1", "data/7": "1", "tune.py": script}
    for name, text in files.items():
        (yard.dir / name).parent.mkdir(exist_ok=True)
        yard.write(name, text)
        os.utime(yard.dir / name, (0, 0))
    assert yard("run", "tune.py", "--trials", 1).out == "4.0\n"
    yard.write(edited, files[edited].replace("1", "11"))
    again = yard("run", "tune.py", "--trials", 2)
    assert again.out == "14.0\n"
    assert (f"Changed since the last: {edited}." in again.err) == (edited != "tune.py")


def test_a_new_file_in_a_folder_that_trials_list_is_other_data(yard):
    script = """
        import glob, optuna, pathlib
        def objective(trial):
            pathlib.Path(f"out/{len(glob.glob('out/*'))}").touch()
            return len(glob.glob("data/*/*"))
        optuna.create_study(study_name="named").optimize(objective)
    """
    for name, text in {"tune.py": script, "data/cats/1.png": "", "out/first": ""}.items():
        os.utime(yard.write(name, text).parent, (0, 0))
    for trials in (1, 2):
        yard("run", "tune.py", "--trials", trials)
        yard.write("data/best.json", "")
        os.utime(yard.dir / "data", (trials, trials))
    yard.write("data/cats/2.png", "")
    assert "Changed since: data/cats/*.png." in yard("run", "tune.py", "--trials", 3, code=2).err


def test_a_new_file_beside_the_script_and_a_table_that_the_set_up_writes_are_data(yard):
    script = """
        import glob, optuna, pathlib, time
        pathlib.Path("clean.csv").write_text(pathlib.Path("raw").read_text())
        pathlib.Path("began.json").write_text(str(time.time()))
        def objective(trial):
            names = ["clean.csv", "began.json", *glob.glob("day-?.csv")]
            return len([open(name).read() for name in names])
        optuna.create_study(study_name="named").optimize(objective)
        pathlib.Path(f"day-total-{time.time_ns()}.csv").touch()
    """
    for name, text in {"tune.py": script, "raw": "1", "day-1.csv": "1"}.items():
        os.utime(yard.write(name, text), (0, 0))
    for trials in (1, 2):
        yard("run", "tune.py", "--trials", trials)
    yard.write("day-2.csv", "2")
    yard.write("raw", "2")
    said = yard("run", "tune.py", "--trials", 3, code=2).err
    assert "Changed since: clean.csv, day-[0-9]*.csv." in said


def test_each_run_of_a_script_whose_module_calls_optimize_draws_anew(yard):
    yard.write("tuner.py", "import optuna\noptuna.create_study().optimize(lambda t: 0, n_trials=1)")
    yard.write("tune.py", "import random\nprint(random.random())\nimport tuner")
    assert yard("run", "tune.py").out != yard("run", "tune.py").out


def test_a_rerun_leaves_a_model_that_the_user_has_saved_since(yard):
    yard.write("tune.py", HOLD + BEST_OF_EACH)
    yard("run", "tune.py", "--study", "both")
    yard.write("best.pt", "trained on all the data")
    yard("run", "tune.py", "--study", "both")
    yard("replay", 0, "--study", "both-2")
    assert (yard.dir / "best.pt").read_text() == "trained on all the data"


def test_a_raised_budget_goes_on_whatever_the_trials_do_not_read(yard):
    script = """
        import argparse, numpy, optuna, os, time
        args, horizon, table = argparse.Namespace(x=0), numpy.timedelta64(7, "D"), "out/rows.csv"
        class Tuner:
            def __init__(self):
                self.pid_at_load, self.seconds, self.winners = os.getpid(), time.process_time(), {}
                self.tag = str(os.getpid())[-4:]
            def objective(self, trial):
                args.x = trial.suggest_float("x", 0, 1)
                trial.set_user_attr("tag", self.tag)
                os.makedirs("out", exist_ok=True), open(table, "a").close()
                return args.x * horizon.astype(int)
            def run(self, name):
                (study := optuna.create_study()).optimize(self.objective, n_trials=1)
                self.winners[name] = study.best_params
                print(study.study_name, len(study.trials) - len(study.trials[:0]))
        tuner = Tuner()
        for name in "ab": tuner.run(name)
    """
    yard.write("tune.py", script)
    yard("run", "tune.py")
    os.utime(yard.dir / "out/rows.csv", (0, 0))
    assert yard("run", "tune.py", "--trials", 2).out == "tune 2\ntune-2 2\n"


def test_a_study_with_a_date_in_its_name_keeps_its_files(yard):
    script = """
        import optuna
        open("rows", "w").close()
        objective = lambda trial: open("rows", "a", 1).write("row\\n")
        optuna.create_study(study_name="lgbm_20240115").optimize(objective, n_trials=1)
    """
    yard.write("tune.py", script)
    yard("run", "tune.py")
    yard("run", "tune.py")
    assert (yard.dir / "rows").read_text() == "row\n"


def test_a_study_in_memory_finds_its_winners_folder_under_any_dir(yard):
    script = """
        import optuna, trialyard
        def objective(trial):
            return (trialyard.trial_dir(trial) / "model").write_text("weights")
        (study := optuna.create_study()).optimize(objective, n_trials=1)
        print((trialyard.trial_dir(study.best_trial) / "model").read_text())
    """
    yard.write("tune.py", script)
    assert yard("run", "tune.py", "--dir", "elsewhere").out == "weights\n"


def test_parameters_that_a_trial_will_not_draw_again_stay_in_sight(yard):
    script = """
        import optuna, os, trialyard
        def objective(trial):
            if "queued" in trial.params:
                return trial.params["queued"]
            if not (own := trialyard.trial_dir(trial) / "checkpoint").exists():
                trial.suggest_int("late", 2, 2)
                trial.report(1.0, 0)
                own.touch()
                hold("saved")
            return trial.params["late"]
        study, space = optuna.create_study(), {"queued": optuna.distributions.IntDistribution(0, 9)}
        waiting = optuna.trial.TrialState.WAITING
        whole = optuna.create_trial(state=waiting, params={"queued": 1}, distributions=space)
        study.add_trial(whole)
        study.optimize(objective, n_trials=2)
        print([trial.value for trial in study.trials])
    """
    yard.write("tune.py", HOLD + textwrap.dedent(script))
    yard.hold("saved")
    run = yard.start("run", "tune.py")
    process = yard.held("saved")
    wait_until(lambda: yard.trials()[-1].intermediate_values)
    process.kill()
    assert run.finish().out == "[1.0, 2.0]\n"
