"""What a script does before ``optimize`` happens in every worker, and must do no harm there."""

from objectives import HOLD
from yard import wait_until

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


def test_a_budget_given_by_flag_goes_on_overriding_the_script(yard):
    yard.write("tune.py", SCRIPT)
    yard("run", "tune.py", "--trials", 2)
    assert "has all its trials" in yard("run", "tune.py").err
    assert len(yard.trials()) == 2
