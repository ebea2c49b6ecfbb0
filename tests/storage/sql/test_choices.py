"""Choices that work in a study in memory come back from the database as they were."""

import enum
import json
import math
import sys
from collections import OrderedDict
from contextlib import closing
from fractions import Fraction

import optuna
import pytest
import torch
from optuna.distributions import CategoricalDistribution, json_to_distribution

from trialyard.storage import Storage
from trialyard.storage.sql.encoding import load_distribution, store_distribution

pytestmark = pytest.mark.filterwarnings("ignore:Choices for a categorical")


class Size(enum.Enum):
    SMALL = 1


@pytest.mark.parametrize(
    "choices",
    [
        [None, "balanced", {0: 1, 1: 5}],
        [{"betas": (0.9, 0.99)}, {"tuple": [1]}],
        [[1, 2], (1, 2), [(3, 3)]],
        [torch.nn.ReLU, "torch.nn.ReLU", torch.optim.Adam, OrderedDict],
        [torch.nn.functional.gelu, torch.tanh, torch.float16, math.sin, Size.SMALL],
    ],
)
def test_each_trial_gets_and_keeps_the_very_choice(tmp_path, choices):
    def objective(trial):
        return choices.index(trial.suggest_categorical("c", choices))

    with closing(Storage(f"sqlite:///{tmp_path}/studies.db")) as storage:
        study = optuna.create_study(storage=storage, sampler=optuna.samplers.RandomSampler(0))
        study.optimize(objective, n_trials=12)
        assert all(trial.params["c"] == choices[int(trial.value)] for trial in study.trials)


def test_where_its_package_is_not_loaded_and_for_stock_optuna_a_class_is_its_name(monkeypatch):
    text = store_distribution(CategoricalDistribution([Fraction]))
    assert load_distribution(text).choices == (Fraction,)
    monkeypatch.delitem(sys.modules, "fractions")
    assert load_distribution(text).choices == ("fractions.Fraction",)
    assert store_distribution(load_distribution(text)) == text
    assert json_to_distribution(text).choices == ("fractions.Fraction",)


def test_an_object_without_a_name_is_refused_with_the_remedy():
    for choice in (torch.nn.ReLU(), lambda: 1):
        with pytest.raises(TypeError, match="classes and functions"):
            store_distribution(CategoricalDistribution([choice]))


def test_the_tuples_of_an_earlier_release_are_read():
    stored = {"name": "CategoricalDistribution", "attributes": {"choices": [[64, 32]]}}
    assert load_distribution(json.dumps(stored | {"yard:tuples": True})).choices == ((64, 32),)
