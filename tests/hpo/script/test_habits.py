"""A script that assumes one process, or a study in memory, is told so. Its harmless twin is not."""

import pickle
import shutil

import pytest
from tuning import script, the_warning, warnings_of

ONE_PROCESS = """
os.environ["CUDA_VISIBLE_DEVICES"] = "0"
best_loss = 9.0
def objective(trial):
    global best_loss
    best_loss = min(best_loss, loss := {}(trial))
    Path("last.txt").write_text(str(trial.number))
    return loss
optuna.create_study().optimize(objective, n_trials=6)
"""


def test_several_workers_are_told_of_each_habit_once(yard):
    script(yard, ONE_PROCESS.format("meet"))
    # Each worker has a trial after the other has begun.
    found = warnings_of(yard("run", "tune.py", "--workers", 2, env={"CUDA_VISIBLE_DEVICES": None}))
    names = ["CUDA_VISIBLE_DEVICES", "`best_loss`", "last.txt"]
    assert [sum(name in line for line in found) for name in names] == [1, 1, 1]
    assert len(found) == 3


def test_state_outside_the_scripts_plain_variables_is_seen(yard):
    script(
        yard,
        """
        import numpy, shelve, tempfile
        class Sampler(optuna.samplers.RandomSampler):
            drawn = 0
            def sample_independent(self, *_):
                self.drawn += 1
                return self.drawn / 10
        models, shelf = tempfile.mkdtemp(dir="."), shelve.open("shelf")
        scores = numpy.memmap("scores", mode="w+", shape=8)
        def objective(trial):
            x = in_pairs(trial)
            Path(models, str(trial.number)).touch()
            shelf[str(trial.number)], scores[trial.number] = x, 1
            return x
        def add_row(study, trial):
            rows = Path("rows.txt")
            rows.write_text((rows.read_text() if rows.exists() else "") + f"{trial.number},")
        study = optuna.create_study(sampler=Sampler())
        study.optimize(objective, n_trials=8, callbacks=[add_row])
        os.listdir(models), scores.sum()
        """,
    )
    found = warnings_of(yard("run", "tune.py", "--workers", 2))
    names = ["`Sampler.drawn`", "`models`", "`shelf`", "`scores`", "overwrite rows.txt"]
    assert [sum(name in line for line in found) for name in names] == [1] * 5, found
    assert len(found) == 5


def test_a_scratch_folder_and_callbacks_that_lose_no_rows_get_no_warning(yard):
    script(
        yard,
        """
        import fcntl, tempfile
        class Sampler(optuna.samplers.RandomSampler):
            def sample_independent(self, study, trial, *_):
                self.last = trial.number / 10
                return self.last
        scratch = tempfile.mkdtemp(dir=".")
        def objective(trial):
            Path(scratch, str(trial.number)).touch()
            return in_pairs(trial)
        def save(study, trial):
            Path("values.json").write_text(json.dumps([each.value for each in study.trials]))
        def add_row(study, trial):
            with open("rows.lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                rows = Path("rows.txt")
                rows.write_text((rows.read_text() if rows.exists() else "") + f"{trial.number},")
        study = optuna.create_study(sampler=Sampler())
        study.optimize(objective, n_trials=8, callbacks=[save, add_row])
        shutil.rmtree(scratch)
        """,
    )
    assert not warnings_of(yard("run", "tune.py", "--workers", 2))


def test_one_worker_is_told_only_when_its_state_is_lost(yard):
    script(yard, ONE_PROCESS.format("draw"))
    assert not warnings_of(yard("run", "tune.py"))
    assert "`best_loss`" in the_warning(yard("run", "tune.py", "--trials", 7))


def test_the_harmless_twin_gets_no_warning(yard):
    script(
        yard,
        """
        import numpy
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
        CACHE = {}
        def objective(trial):
            is_missing = not os.path.exists("features.txt")
            x = meet(trial)
            if is_missing:
                Path("features.txt").write_text(str(os.getpid()))
            CACHE.setdefault("features", Path("features.txt").read_text())
            Path(f"model-{trial.number}.txt").write_text(str(x))
            Path(f"scratch-{os.getpid()}.txt").write_text(str(x))
            Path("same.txt").write_text("always")
            print(x, file=open("all.log", "a"))
            trial.set_user_attr("plain", {"a": [1, numpy.float64(x)]})
            return x
        study = optuna.create_study()
        study.optimize(objective, n_trials=6, callbacks=[lambda study, trial: study.best_value])
        """,
    )
    assert not warnings_of(yard("run", "tune.py", "--workers", 2))


def test_torch_save_and_a_tensor_in_an_attribute_are_seen(yard):
    script(
        yard,
        """
        import torch
        def objective(trial):
            torch.save(trial.number, "best.pt")
            trial.set_user_attr("weights", {"w": torch.ones(2)})
            return in_pairs(trial)
        optuna.create_study().optimize(objective, n_trials=4)
        """,
    )
    found = "\n".join(warnings_of(yard("run", "tune.py", "--workers", 2)))
    assert "overwrite best.pt" in found
    assert "set_user_attr('weights') was given a value of type Tensor" in found


@pytest.mark.parametrize("storage", [None, "sqlite:///own.db"])
def test_only_a_study_in_memory_is_pickled_with_its_trials_or_warns_of_types(yard, storage):
    script(
        yard,
        f"""
        import pickle
        def save(study, trial=None):
            Path("last.pkl" if trial else "study.pkl").write_bytes(pickle.dumps(study))
        def objective(trial):
            pickle.loads(pickle.dumps(trial)).set_user_attr("from a copy", 1)
            trial.set_user_attr("shape", (1, 2))
            return draw(trial)
        study = optuna.create_study(storage={storage!r})
        study.optimize(objective, n_trials=3, callbacks=[save])
        save(study)
        """,
    )
    found = warnings_of(yard("run", "tune.py"))
    assert ["'shape'" in line for line in found] == [True] * (storage is None)
    if storage:
        assert b"own.db" in (yard.dir / "study.pkl").read_bytes()
        return
    shutil.rmtree(yard.dir / "runs")
    for name in ("last.pkl", "study.pkl"):
        study = pickle.loads((yard.dir / name).read_bytes())
        assert [trial.user_attrs["from a copy"] for trial in study.trials] == [1] * 3
    study.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=1)
    assert len(study.trials) == 4
