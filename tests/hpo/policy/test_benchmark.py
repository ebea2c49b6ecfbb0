import importlib
from pathlib import Path

import numpy as np
import pytest

from trialyard.hpo import CurvePruner, CurveSampler
from trialyard.hpo.pausing import PauseScheduler

FOLDER = Path(__file__).parents[3] / "benchmarks" / "epochs"


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module("replay"), importlib.import_module("simulate")


@pytest.mark.parametrize("rows", ["fresh", "nearest"])
def test_the_simulation_counts_as_the_measure_does(bench, tmp_path, rows):
    replay, simulate = bench
    path = tmp_path / "plain.npz"
    with np.load(FOLDER / "tables" / "digits-loss.npz") as data:
        np.savez(path, val=data["val"], params=data["params"])
    policy = replay.Policy(lambda seed, epochs: (CurveSampler(seed), CurvePruner(epochs)))
    measured = replay.run_study(replay.Table.load(path), policy, 2, [], rows == "fresh")
    simulated = simulate.simulate(path, policy, 2, simulate.Setting(rows=rows))
    assert simulated["costs"] == measured.costs
    assert len(simulated["work"]) == measured.trials


def test_the_pair_needs_fewer_epochs_than_unpruned_random_search_can(bench):
    replay, simulate = bench
    policy = replay.Policy(lambda seed, epochs: (CurveSampler(seed), CurvePruner(epochs)))
    path = FOLDER / "tables" / "fashion-error.npz"
    costs = [
        simulate.simulate(path, policy, seed, simulate.Setting())["costs"] for seed in range(4)
    ]
    # The targets are what 20, 50 and 100 random trials reach.
    assert np.all(np.median(costs, axis=0) < np.array(replay.TARGETS) / 2)


def test_on_equal_epochs_the_policy_is_well_ahead_of_optunas_default(bench):
    replay, simulate = bench
    pair = replay.Policy(lambda seed, epochs: (CurveSampler(seed), CurvePruner(epochs)))

    def regret(policy, scheduler=None):
        setting = simulate.Setting(work=3)
        paths = sorted((FOLDER / "tables").glob("*.npz"))
        runs = [
            simulate.simulate(p, policy, s, setting, scheduler) for p in paths for s in range(4)
        ]
        return np.mean([run["regret"] for run in runs])

    default = regret(replay.BASELINES["default"])
    assert regret(pair) < 0.7 * default
    assert regret(pair, PauseScheduler) < 0.7 * default
