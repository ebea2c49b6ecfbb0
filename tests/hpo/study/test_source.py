"""Which edits leave a study's code the same, and what is refused otherwise."""

import ast
import json
import os
import sys
import time
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import optuna
import pytest

from trialyard.hpo.effects.usage import trees_of
from trialyard.hpo.effects.variables import take_snapshot
from trialyard.hpo.study import fingerprints, source
from trialyard.hpo.study.config import NO_FILE, Target
from trialyard.hpo.study.fingerprints import changed_data
from trialyard.hpo.study.source import code_of_files, describe, read_code
from trialyard.trials.snapshot import Snapshot

SCRIPT = '''
"""Tunes."""
import optuna
N_TRIALS = 20

def plot(study):
    print("plot")

def objective(trial):
    import metric
    return metric.score(trial.suggest_float("lr", 1e-4, 1e-1, log=True)) * 2

def main():
    study = optuna.create_study()
    study.optimize(objective, n_trials=N_TRIALS)
    plot(study)

if __name__ == "__main__":
    main()
    print("done")
'''
FILES = {
    "tune.py": SCRIPT,
    "metric.py": "def score(lr):\n    return lr + optimize(lr, 10)\n",
    "other.py": "A = 1",
}
SWEEP = "command: python train.py {lr}\nparameters:\n  lr: {low: 1, high: 2}\n"


@pytest.fixture(autouse=True)
def without_the_tests_own_modules(monkeypatch):
    monkeypatch.setattr(source, "is_users", lambda namespace: False)


def code_in(folder, files, **data):
    folder.mkdir()
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    if "sweep.yaml" in files:
        return code_of_files([folder / "sweep.yaml", folder / "train.py"])
    return read_code(Target(file=folder / "tune.py"), Snapshot(data), apart_from=())


def differences(tmp_path, files, name, old, new):
    """The two versions lie at different paths, as on two hosts."""
    assert old in files[name]
    first = describe(code_in(tmp_path / "a", files), 1)
    edited = files | {name: files[name].replace(old, new)}
    return code_in(tmp_path / "b", edited).differences(first)


@pytest.mark.parametrize(
    ("name", "old", "new", "is_refused"),
    [
        ("tune.py", "import optuna", "import optuna  # A comment.", False),
        ("tune.py", "Tunes.", "Tunes well.", False),
        ("tune.py", "(objective, n_trials", "(\n        objective,\n        n_trials", False),
        ("tune.py", "1e-1", "1.0", False),
        ("tune.py", "= 20", "= 50", False),
        ("tune.py", '"plot"', '"another plot"', False),
        ("tune.py", '"done"', '"all done"', False),
        ("other.py", "1", "2", False),
        ("tune.py", "* 2", "* 3", True),
        ("metric.py", "lr, 10", "lr, 99", True),
        ("tune.py", '"lr"', '"rate"', True),
        ("metric.py", "return lr", "return -lr", True),
    ],
)
def test_edits_to_a_script(tmp_path, name, old, new, is_refused):
    assert differences(tmp_path, FILES, name, old, new) == [name] * is_refused


@pytest.mark.parametrize(
    ("name", "old", "new", "is_refused"),
    [
        ("sweep.yaml", "high: 2}", "high: 3}  # Wider.", False),
        ("sweep.yaml", "{lr}", "{lr} --fast", True),
        ("train.py", "print(1)", "print(2)", True),
        ("nets/__init__.py", "SIZE = 1", "SIZE = 2", True),
        ("nets/small.py", "A = 1", "A = 2", True),
        ("nets/blocks.py", "B = 1", "B = 2", True),
        ("nets/unused.py", "C = 1", "C = 2", False),
    ],
)
def test_edits_to_a_sweep(tmp_path, name, old, new, is_refused):
    files = {"sweep.yaml": SWEEP, "train.py": "from nets import small\nprint(1)"}
    files |= {"nets/__init__.py": "SIZE = 1", "nets/small.py": "from . import blocks\nA = 1"}
    files |= {"nets/blocks.py": "B = 1", "nets/unused.py": "C = 1"}
    assert differences(tmp_path, files, name, old, new) == [name] * is_refused


def test_what_follows_another_librarys_optimize_is_code(tmp_path):
    files = {"tune.py": "net = ipex.optimize(net)\ndef objective(trial): return net() * 2"}
    assert differences(tmp_path, files, "tune.py", "* 2", "* 3") == ["tune.py"]


def test_data_may_differ_by_rounding_and_not_by_its_split(tmp_path):
    rows = np.random.default_rng(0).normal(size=(5000, 8))
    first = describe(code_in(tmp_path / "a", FILES, x=rows, val=list(range(50))), 1)
    rounded = code_in(tmp_path / "b", FILES, x=rows.astype("float32"), val=list(range(50)))
    assert rounded.differences(first) == []
    shuffled = code_in(tmp_path / "c", FILES, x=rows[::-1], val=list(range(1, 51)))
    assert sorted(shuffled.differences(first)) == ["the data in `val`", "the data in `x`"]


@pytest.mark.parametrize(
    ("edit", "found"),
    [
        ({"scale": 50}, ["the data in `config.scale`"]),
        ({"model": "large"}, ["the data in `config.model`"]),
        ({"high": 9, "n_trials": 9, "out_dir": "b", "began": 1.8e9, "device": "cuda"}, []),
    ],
)
def test_settings_that_the_objective_reaches_count_as_data(edit, found):
    first = {"scale": 1, "model": "small", "high": 2, "n_trials": 2, "out_dir": "a"}
    first |= {"began": 1.7e9, "device": "cpu"}
    assert code_with(first | edit).differences(describe(code_with(first), 1)) == found


def code_with(config):
    text = "def f(trial): return trial.suggest_int('n', 1, config['high']) * train(**config)"
    exec(text, namespace := {"__name__": "__main__", "config": config})
    reached = Snapshot({"objective": namespace["f"]})
    return read_code(Target(file=Path("tune.py").absolute()), reached, (), [ast.parse(text)])


@pytest.mark.parametrize("place", ["config.json", "conf/model/large.yaml", "cell", None])
@pytest.mark.parametrize(
    ("name", "old", "new", "counts"),
    [
        ("model_name_or_path", "bert-base", "bert-large", True),
        ("model_checkpoint", "Qwen/Qwen2.5-0.5B", "Qwen/Qwen2.5-1.5B", True),
        ("data_dir", "./data/v1", "./data/v2", True),
        ("root", Path("/data/cats"), Path("/data/dogs"), True),
        ("prompt", "Say whether this review is kind. " * 2, "Rate it from one to five. " * 2, True),
        ("rank", 8, 16, True),
        ("start_lr", 1e-3, 1e-4, True),
        ("data_dir", "/mnt/cats", "/scratch/cats", False),
        ("checkpoint_dir", "a/b", "a/c", False),
        ("gpu_id", 0, 1, False),
        ("url", "postgresql://me:a@db/x", "postgresql://me:b@db/x", False),
    ],
)
def test_a_setting_that_could_vary_by_itself_counts_if_the_user_has_typed_it(
    tmp_path, monkeypatch, place, name, old, new, counts
):
    monkeypatch.chdir(tmp_path)

    def code(value):
        text = json.dumps({name: value}, default=str)
        if place == "cell":
            monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(_ih=[text]))
        elif place:
            Path(place).parent.mkdir(parents=True, exist_ok=True)
            Path(place).write_text(text)
            os.utime(place, (0, 0))
        return code_with({name: value})

    stored = describe(code(old), 1)
    assert not code(old).differences(stored)
    assert bool(code(new).differences(stored)) == bool(counts and place)


def edit_is_found(set_up, edit, body, *, is_notebook=False, config=None):
    """Runs a program twice, as a script or as cells. ``edit`` replaces a text in between."""

    def code(text):
        if config:
            Path("config.json").write_text(text.partition("#")[2])
            os.utime("config.json", (0, 0))
        Path("tune.py").write_text(source := f"{text}\ndef objective(trial):\n    {body}")
        main = ModuleType("__main__")
        vars(main).update({"_ih": [source]} if is_notebook else {})
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "__main__", main)
            exec(compile(source, Path("tune.py").absolute(), "exec"), vars(main))
            reached = take_snapshot({"objective": main.objective})
            target = NO_FILE if is_notebook else Target(file=Path("tune.py").absolute())
            return read_code(target, reached, (), trees_of(reached)).data

    set_up += f"  #{json.dumps(config)}" if config else ""
    return bool(list(changed_data(code(set_up), code(set_up.replace(*edit)))))


READS = "import json; cfg = json.load(open('config.json'))"
HYDRA = "from omegaconf import OmegaConf; cfg = OmegaConf.load('config.json')"


@pytest.mark.parametrize(
    ("set_up", "config", "edit", "body", "counts"),
    [
        (READS, {"k": 1}, ("1", "2"), "p = {}; p['k'] = cfg['k']", True),
        (READS, {"k": 1}, ("1", "2"), "cfg['k'] = 5", False),
        (READS, {"last": {"k": 1}}, ("1", "2"), "cfg['last'] = {}", False),
        (READS, {"k": 1}, ("1", '1, "smoothing": 2'), "f(**cfg)", True),
        (READS, {"k": 1}, ("1", '1, "n_workers": 2'), "f(**cfg)", False),
        (READS, {"weights": None}, ("null", '{"a": 2}'), "f(**cfg)", True),
        (READS, {"log_transform": False}, ("false", "true"), "f(**cfg)", True),
        (READS, {"time_window": 7}, ("7", "8"), "f(**cfg)", True),
        (READS, {"output_activation": "relu"}, ("relu", "tanh"), "f(**cfg)", True),
        (READS, {"log_every": 7, "time_limit": 7}, ("7", "8"), "f(**cfg)", False),
        (READS, {"data": "v1/train.csv"}, ("v1", "v2"), "f(**cfg)", True),
        (READS, {"outdir": "a1", "log_to_wandb": 1}, ("1", "2"), "f(**cfg)", False),
        (READS, {"k": 1}, ("1", '1, "x": 2'), "f(**cfg, x=trial.suggest_int('x', 0, 9))", False),
        (HYDRA, {"name": "a${oc.decode:'1'}"}, ("1", "2"), "cfg.name", False),
        ("import os\nif os.path.exists('.'): k = int(1)", None, ("1", "2"), "f(k)", True),
        ("files = ['tmp1/a', 'tmp3/a'] * 9", None, ("1", "2"), "f(files)", False),
        (HYDRA, {"k": 1}, ("1", "2"), "cfg.get('k')", True),
        (HYDRA, {"base": 1, "k": "${base}"}, ("1", "2"), "cfg.k", True),
        (HYDRA, {"net": {"_target_": "a.Small"}}, ("Small", "Large"), "f(cfg.net)", True),
        (HYDRA, {"k": 1, "unread": 7}, ("7", "8"), "cfg.k", False),
        ("rows = [('a.jpg', 0)] * 30", None, ("30", "40"), "f(rows)", True),
        ("files = ['a/cat/1', 'a/dog/2'] * 9", None, ("cat", "cow"), "f(files)", True),
        ("files = ['/a/cat/1', '/a/dog/2'] * 9", None, ("/a/", "/mnt/b/"), "f(files)", False),
        ("import numpy as np; x = np.array([1, np.nan])", None, ("np.nan", "0"), "f(x)", True),
        ("import uuid; u = uuid.uuid4().hex[:3]; tag = f'a{u}'", None, ("", ""), "f(tag)", False),
        ("import os; n = len(os.listdir()); os.mkdir(str(n))", None, ("", ""), "f(n)", False),
        (
            "import time; c = {'k': 1, 'at': time.time()}; k = c['k']",
            None,
            ("1", "2"),
            "f(k)",
            True,
        ),
    ],
)
def test_what_a_scripts_rerun_counts_as_an_edit(
    tmp_path, monkeypatch, set_up, config, edit, body, counts
):
    monkeypatch.chdir(tmp_path)
    assert edit_is_found(set_up, edit, body, config=config) == counts


@pytest.mark.parametrize(
    ("made", "old", "new", "counts"),
    [
        ("nn.MSELoss()", "MSE", "L1", True),
        ("nn.CrossEntropyLoss(label_smoothing=0.1)", "0.1", "0.2", True),
        ("nn.CrossEntropyLoss(None)", "None", "torch.ones(2)", True),
        ("DataLoader(Subset([0], range(5)))", "5", "9", True),
        ("DataLoader([0], shuffle=False)", "False", "True", True),
        (
            "DataLoader([0], num_workers=0, pin_memory=0)",
            "s=0, pin_memory=0",
            "s=1, pin_memory=1",
            False,
        ),
        ("nn.Dropout().train()", "train", "eval", False),
        ("make_pipeline(PCA())", "PCA()", "PCA(), PCA()", True),
        ("{'a'}", "'a'", "'a', 'b'", True),
        ("datetime.date(2020, 1, 1)", "2020", "2021", True),
    ],
)
def test_what_a_notebook_counts_as_an_edit(tmp_path, monkeypatch, made, old, new, counts):
    monkeypatch.chdir(tmp_path)
    imports = (
        "import datetime, torch; from torch import nn; from torch.utils.data import *\n"
        "from sklearn import decomposition as d, pipeline as p\n"
        "make_pipeline, PCA = p.make_pipeline, d.PCA\n"
    )
    edit = f"= {made}", f"= {made.replace(old, new)}"
    assert edit_is_found(f"{imports}used = {made}", edit, "f(used)", is_notebook=True) == counts


def test_a_sweep_notices_an_edit_to_the_settings_that_its_program_opens(yard):
    yard.write("train.py", "print('loss', open('config.yaml').read())")
    sweep = f"command: {sys.executable} train.py {{x}}\nmonitor: loss\nparameters: {{x: [1, 2]}}"
    yard.write("sweep.yaml", sweep)
    yard.write("config.yaml", "1")
    os.utime(yard.dir / "config.yaml", (0, 0))
    yard("run", "sweep.yaml", "--direction=minimize", "--trials=1")
    yard.write("config.yaml", "2")
    assert "Changed since: config.yaml" in yard("run", "sweep.yaml", "--trials=2", code=2).err


def test_changed_code_is_refused_until_accepted_and_confirm_runs_what_the_study_ran(yard):
    objective = "def objective(trial): return lib.FLOOR + int(sys.argv[1]) * scale"
    yard.write("tune.py", f"import lib, os, sys\nscale = int(os.getenv('S', 1))\n{objective}")
    yard.write("lib.py", "FLOOR = 0")
    run = ("run", "tune.py", "--direction", "minimize")
    yard(*run, "--trials", 1, "--", 5)
    assert "the arguments" in yard(*run, "--trials", 2, "--", 6, code=2).err
    yard.write("lib.py", "FLOOR = 100")
    refused = yard(*run, "--trials", 2, "--", 5, code=2).err
    assert all(part in refused for part in ("lib.py", "--accept-changes", "--from tune"))
    assert yard.json("confirm", "--seeds", 1)[0]["values"] == [5]
    assert json.loads(yard("confirm", "--json", "--seeds", 1, "--", 7).out)[0]["values"] == [7]
    assert "`scale`" in yard("confirm", env={"S": "2"}, code=2).err
    assert "Trial 0: 5.0 " in yard("replay").out
    assert "Trial 0: 105.0 " in yard("replay", "tune.py").out
    yard(*run, "--trials", 2, "--accept-changes", "--", 5)
    found = [(t.value, t.system_attrs["yard:code_version"]) for t in yard.trials("tune")]
    assert found == [(5, 1), (105, 2)]
    yard(*run, "--trials", 3, "--accept-changes", "--", 8)
    assert "Trial 0: 5.0 " in yard("replay").out and "Trial 1: 105.0 " in yard("replay", 1).out
    assert "Trial 0 ran an earlier version" in yard("confirm", "--seeds", 1).err
    yard("best", "--out", "winner")
    (command,) = (yard.dir / "winner").rglob("command.json")
    assert (
        json.loads(command.read_text())["arguments"] == ["5"]
        and "earlier" not in command.read_text()
    )


def test_a_changed_space_stops_at_once_and_its_remedy_works(yard):
    body = "def objective(trial): return trial.suggest_categorical('p', {})"
    run = ("run", "tune.py", "--direction", "minimize", "--trials")
    yard.write("tune.py", body.format([16, 32]))
    yard(*run, 2)
    yard.write("tune.py", body.format([8, 64]))
    refused = yard(*run, 4, code=2)
    assert "'p'" in refused.err and "--study NEW --from tune" in refused.err
    assert [t.state.name for t in yard.trials()] == ["COMPLETE", "COMPLETE", "WAITING"]
    assert yard.study()._storage.get_study_system_attrs(1)["yard:budget"]["trials"] == 2
    yard(*run, 4, "--study", "new", "--from", "tune")
    assert [t.state.name for t in yard.trials("new")] == ["COMPLETE"] * 4


def test_a_baseline_that_names_no_parameter_is_refused(yard):
    yard.write("tune.py", "objective = lambda trial: trial.suggest_float('lr', 0, 1)")
    words = ("--direction", "minimize", "--trials", 3, "--baseline", "rate=0.1")
    assert "'rate'" in yard("run", "tune.py", *words, code=2).err
    assert [trial.state.name for trial in yard.trials()] == ["FAIL"]


def test_a_baseline_of_zero_on_a_log_scale_fails_with_the_remedy(yard):
    yard.write("tune.py", "objective = lambda trial: trial.suggest_float('wd', 1e-6, 1, log=True)")
    done = yard("run", "tune.py", "--direction", "minimize", "--trials", 1, "--baseline", "wd=0")
    assert "such as 1e-12" in done.err and "Traceback" not in done.err


def test_a_large_library_leaves_room_for_the_users_own_modules(tmp_path, monkeypatch):
    (tmp_path / "big").mkdir()
    names = ["tune.py", "own.py", "big/__init__.py", *(f"big/{n}.py" for n in range(5))]
    for name in names:
        (tmp_path / name).touch()
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__file__=str(tmp_path / name)))
    monkeypatch.setattr(source, "is_users", lambda its: str(tmp_path) in str(its.get("__file__")))
    monkeypatch.setattr(source, "MAX_FILES", 4)
    assert "own.py" in read_code(Target(file=tmp_path / "tune.py"), Snapshot({}), ()).files


def test_a_column_of_large_numbers_hides_no_change_in_another(tmp_path):
    ids, labels = 15_600_000 + np.arange(200), np.arange(200) % 10 == 0
    first = describe(code_in(tmp_path / "a", FILES, x=np.column_stack([ids, labels])), 1)
    flipped = code_in(tmp_path / "b", FILES, x=np.column_stack([ids, ~labels]))
    assert flipped.differences(first) == ["the data in `x`"]


HOLDERS = """
import functools
def plain(trial, given): return given
class Objective:
    def __init__(self, given): self.given = given
    def __call__(self, trial): return self.given
forms = [
    functools.partial(plain, given=value), functools.partial(plain, value), Objective(value),
    Objective(value).__call__, lambda trial, given=value: given, lambda trial: value,
]
"""


def finished(x):
    study = optuna.create_study()
    space = {"x": optuna.distributions.IntDistribution(0, 9)}
    study.add_trial(optuna.trial.create_trial(params={"x": x}, distributions=space, value=0))
    return study


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        (1, 2, True),
        (None, "balanced", True),
        (["a"], ["a", "b"], True),
        ("2020-01-01", "2023-01-01", True),
        (min, max, True),
        (finished(1), finished(2), True),
        (finished(1), finished(1), False),
        (["a", "b"], ["b", "a"], False),
        ("run-3fa85f64", "run-9b1deb4d", False),
        (time.monotonic(), time.monotonic() - 0.01, False),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_setting_counts_however_the_objective_gets_it(tmp_path, monkeypatch, old, new, counts):
    monkeypatch.setattr(fingerprints, "is_users", lambda space: space.get("__name__") == "__main__")

    def codes(value):
        exec(HOLDERS, space := {"__name__": "__main__", "value": value})
        trees = [n for n in ast.walk(ast.parse(HOLDERS)) if isinstance(n, ast.FunctionDef)]
        for form in space["forms"]:
            reached = take_snapshot({"objective": form})
            yield read_code(Target(file=tmp_path / "tune.py"), reached, (), trees)

    pairs = zip(codes(old), codes(new), strict=True)
    assert [bool(b.differences(describe(a, 1))) for a, b in pairs] == [counts] * 6


@pytest.mark.parametrize(
    ("line", "name", "old", "new", "counts"),
    [
        ("size = int(os.environ.get('SIZE', 64)); f(size)", "SIZE", None, "128", True),
        ("size = int(os.environ.get('SIZE', 64)); print(size)", "SIZE", None, "128", False),
        ("return int(os.getenv('SIZE', '64'))", "SIZE", None, "64", False),
        ("return os.environ['SLURMD_NODENAME']", "SLURMD_NODENAME", "a", "b", False),
        ("return os.environ['MODEL']", "MODEL", "small", "large", True),
        ("return os.environ['RANK']", "RANK", "0", "1", False),
        ("return os.environ['HF_TOKEN']", "HF_TOKEN", "a", "b", False),
        ("if os.environ.get('DEBUG'): print()", "DEBUG", "1", "2", False),
        ("return int(os.environ.get('STOP_AT', -1))", "STOP_AT", "3", None, False),
    ],
)
def test_a_variable_that_only_a_trial_reads_counts(monkeypatch, line, name, old, new, counts):
    def code(value):
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name, raising=False)
        return read_code(NO_FILE, Snapshot({}), (), [ast.parse(line)])

    stored = describe(code(old), 1)
    assert code(new).differences(stored) == [f"the data in `os.environ[{name!r}]`"] * counts


@pytest.mark.parametrize(
    "line",
    [
        "N_TRIALS = 20",
        "def f(): n_trials: int = 20; optimize(g, n_trials=n_trials)",
        "p.add_argument('--n-trials', default=20)",
    ],
)
def test_a_number_of_trials_is_a_budget_in_any_file(tmp_path, line):
    assert differences(tmp_path, FILES | {"metric.py": line}, "metric.py", "20", "40") == []


def test_a_number_of_trials_that_a_trial_itself_counts_to_is_code(tmp_path):
    files = FILES | {"metric.py": "def score(lr):\n    num_trials = 20\n    return num_trials"}
    assert differences(tmp_path, files, "metric.py", "20", "40") == ["metric.py"]


def test_a_column_that_becomes_a_category_is_other_data(tmp_path):
    frame = pytest.importorskip("pandas").DataFrame({"zone": [1, 2, 1], "size": [0.5, 0.1, 0.7]})
    stored = describe(code_in(tmp_path / "a", FILES, x=frame), 1)
    edited = code_in(tmp_path / "b", FILES, x=frame.astype({"zone": "category"}))
    assert edited.differences(stored) == ["the data in `x`"]


def test_an_argument_that_gave_the_budget_may_be_raised_and_no_other(yard):
    script = """
    import sys, optuna
    study = optuna.create_study(study_name="named")
    study.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=int(sys.argv[2]))
    """
    yard.write("tune.py", script)
    for trials in (2, 3):
        yard("run", "tune.py", "--", "--n-trials", trials, "--eeg-trials=3")
    assert len(yard.trials()) == 3
    refused = yard("run", "tune.py", "--", "--n-trials", 4, "--eeg-trials=4", code=2)
    assert "the arguments" in refused.err
