import pickle

import optuna
import pytest
from yard import wait_until

from trialyard.hpo.worker.observed_trial import ObservedTrial
from trialyard.storage import attrs
from trialyard.storage.optuna_private import trial_id_of


def queued(params, user_attrs=None):
    study = optuna.create_study()
    study.enqueue_trial(params, user_attrs)
    study.ask()
    return ObservedTrial(study, trial_id_of(study.trials[0]), None)


def test_a_queued_trial_can_be_sent_to_another_process():
    trial = queued({"shape": [64, 32]})
    with pytest.warns(UserWarning, match="Choices"):
        assert trial.suggest_categorical("shape", [(8,), (64, 32)]) == (64, 32)
    copy = pickle.loads(pickle.dumps(trial))
    assert (type(copy), copy.params) == (optuna.Trial, {"shape": (64, 32)})


STOPPED = """
import pathlib, time, trialyard.trials.context

def objective(trial):
    saved = pathlib.Path("epoch")
    for epoch in range(int(saved.read_text()) if saved.exists() else 0, 4):
        if epoch == 2:
            pathlib.Path("reached").touch()
            while not trialyard.trials.context.current_context().should_interrupt():
                time.sleep(0.01)
        saved.write_text(str(epoch + 1))
        trial.set_user_attr(f"epoch {epoch}", True)
        trial.report(1.0, epoch)
    return 1.0
"""


def test_a_stop_keeps_the_epoch_that_the_objective_has_saved_itself(yard):
    yard.write("tune.py", STOPPED)
    words = ("run", "tune.py", "--direction=minimize", "--trials=1")
    first = yard.start(*words)
    wait_until((yard.dir / "reached").exists)
    first.terminate()
    first.wait()
    yard(*words)
    (trial,) = yard.trials()
    assert list(trial.intermediate_values) == [0, 1, 2, 3] and trial.user_attrs["epoch 2"]


def test_an_earlier_studys_value_is_kept_only_where_it_fits():
    trial = queued({"inside": 0.5, "outside": 7.0}, {attrs.FROM_TRIAL: 3})
    assert trial.suggest_float("inside", 0, 1) == 0.5
    assert 0 <= trial.suggest_float("outside", 0, 1) <= 1
