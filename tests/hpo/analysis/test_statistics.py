import math
import random

import pytest

from trialyard.hpo.analysis.confirmation import Candidate, Confirmation, compare
from trialyard.hpo.analysis.statistics import t_quantile
from trialyard.hpo.display.summary import conclusions, describe

RUNS = 1000


def compared(*rows, maximize=False):
    given = [Candidate(number=n, params={}, value=0.0, values=row) for n, row in enumerate(rows)]
    return compare(given, maximize=maximize)


def simulated(means, seeds, *, shared=0.0, noise=1.0):
    """``shared`` is the noise that a seed gives to every candidate alike."""
    rng = random.Random(1)
    for _ in range(RUNS):
        luck = [rng.gauss(0, shared) for _ in range(seeds)]
        yield compared(*([mean + each + rng.gauss(0, noise) for each in luck] for mean in means))


@pytest.mark.parametrize(
    ("level", "degrees", "published"),
    [(0.95, 1, 12.706), (0.95, 2, 4.303), (0.95, 4, 2.776), (0.99, 9, 3.250), (0.95, 120, 1.980)],
)
def test_quantiles_are_those_of_the_tables(level, degrees, published):
    assert t_quantile(level, degrees) == pytest.approx(published, abs=1e-3)


@pytest.mark.parametrize("seeds", [2, 5])
def test_intervals_cover_the_true_mean_95_times_in_100(seeds):
    means = (0.0, 0.5, 3.0)
    found = [c.low <= means[c.number] <= c.high for run in simulated(means, seeds) for c in run]
    assert sum(found) / len(found) == pytest.approx(0.95, abs=0.012)


@pytest.mark.parametrize(("count", "seeds"), [(2, 5), (3, 5), (6, 4)])
def test_equal_candidates_are_seldom_called_different(count, seeds):
    alarms = [not all(c.tied for c in run) for run in simulated([0.0] * count, seeds, shared=1.0)]
    assert sum(alarms) / RUNS <= 0.06


def test_a_clear_gap_is_found_under_the_luck_that_the_seeds_share():
    runs = simulated((0.0, 5.0, 5.0), 5, shared=20.0)
    assert sum([c.tied for c in run] == [True, False, False] for run in runs) / RUNS > 0.95


def test_the_order_follows_the_direction_and_one_seed_tells_nothing():
    found = compared([1.0], [2.0], maximize=True)
    assert [(c.number, c.low, c.tied) for c in found] == [(1, None, True), (0, None, True)]


def test_a_run_that_diverged_spoils_its_mean_and_one_that_failed_is_left_out():
    found = compared([0.0, math.nan, 0.0], [5.0, 6.0, None], [None] * 3)
    assert [(c.number, c.tied) for c in found] == [(1, True), (0, False), (2, True)]
    assert (found[0].mean, math.isnan(found[1].mean), found[2].mean) == (5.5, True, None)
    confirmation = Confirmation(candidates=found, seeds=[7, 8, 9], maximize=False, winner=0)
    said = " ".join(conclusions(confirmation))
    assert "Trial 1 has the best mean, though the study chose trial 0" in said
    assert "tied" not in said
    assert "diverged or pruned itself on 1 of 3 seeds" in said
    assert "4 runs of trials 1 and 2 failed" in said
    assert max(map(len, describe(confirmation).splitlines())) <= 80


@pytest.mark.parametrize("sign", [1, -1])
def test_missing_an_unlucky_seed_wins_nothing(sign):
    rows = [[1.1, 2.1, 3.1, None], [1.0, 2.0, 3.0, 9.0]]
    found = compared(*([v and sign * v for v in row] for row in rows), maximize=sign < 0)
    assert [(c.number, c.tied) for c in found] == [(1, True), (0, False)]
    assert found[0].mean == sign * 2.0


def test_a_broken_constraint_is_told_and_a_candidate_without_a_mean_is_not_the_best():
    candidates = compared([math.nan, 1.0], [2.0, math.nan])
    found = Confirmation(
        candidates=candidates, seeds=[1, 2], maximize=False, winner=0, infeasible=[1]
    )
    assert "Trial 1 broke a constraint on 1 of 2 seeds." in conclusions(found)
    assert "best\n" not in describe(found)


def test_a_candidate_that_breaks_its_constraint_comes_after_the_others():
    broken = Candidate(number=0, params={}, value=0.0, values=[1.0, 1.1], feasible=False)
    sound = Candidate(number=1, params={}, value=0.0, values=[2.0, 1.0])
    ranked = compare([broken, sound], maximize=False)
    assert [(each.number, each.tied) for each in ranked] == [(1, True), (0, False)]
    found = Confirmation(candidates=ranked, seeds=[1, 2], maximize=False, winner=0)
    assert "infeasible" in describe(found)
