import math

import numpy as np
import optuna
from hypothesis import given, settings
from hypothesis import strategies as st
from optuna.trial import TrialState, create_trial

from trialyard.hpo import CurvePruner
from trialyard.hpo.policy import pruner
from trialyard.hpo.policy.curves import TrialCurve


def facts(curve):
    names = "reports first_epoch previous_epoch epoch step best latest stalled flat diverged"
    plain = [getattr(curve, name) for name in names.split()]
    return plain, np.nan_to_num(curve.rungs, nan=-1).tolist(), list(map(curve.best_at, range(32)))


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 30), st.sampled_from([1.0, 2.0, 3.0, math.nan]))))
def test_reading_bit_by_bit_and_in_any_order_equals_reading_at_once(reports):
    trial, last, read = create_trial(state=TrialState.RUNNING), None, []
    for step, value in reports:
        trial.intermediate_values.setdefault(step, value)
        last = TrialCurve(trial, (1,), last)
        read.append((last, facts(TrialCurve(trial, (1,)))))
    assert all(facts(curve) == expected for curve, expected in read)


def test_a_verdict_on_a_long_curve_reads_one_report_and_seldom_the_study(monkeypatch):
    study = optuna.create_study(pruner=CurvePruner(5000))
    study.add_trial(create_trial(value=1.0, intermediate_values={1: 2.0, 5000: 1.0}))
    calls = []

    def count(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (calls.append(name), real(*args))[1])

    count(TrialCurve, "_take")
    count(pruner, "read_history")
    trial = study.ask()
    for step in range(1, 4001):
        trial.report(0.5, step)  # It stalls, but it has beaten the best.
        assert not trial.should_prune()
    assert calls.count("_take") == 4000 + 2
    assert calls.count("read_history") < 200
