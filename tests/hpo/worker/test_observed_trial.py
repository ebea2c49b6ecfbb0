import pickle

import optuna
import pytest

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


def test_an_earlier_studys_value_is_kept_only_where_it_fits():
    trial = queued({"inside": 0.5, "outside": 7.0}, {attrs.FROM_TRIAL: 3})
    assert trial.suggest_float("inside", 0, 1) == 0.5
    assert 0 <= trial.suggest_float("outside", 0, 1) <= 1
