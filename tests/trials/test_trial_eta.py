import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trialyard.trials.trial_eta import TrialEta


def simulate(*, epochs=9, steps=20, lead=0, every=1, cold=1, length=True, resume_at=None):
    """(epoch, estimate, truth) at each step of 1 s, with 20 s of validation and 2 s of saving."""
    eta, now, seen = TrialEta(epochs), 0.0, []
    for epoch in range(1, epochs + 1):
        if epoch == resume_at:
            state, eta = eta.state_dict(), TrialEta(epochs)
            eta.load_state_dict(state)
            seen.append((epoch, eta.seconds(now), now))
        eta.begin_epoch(now)
        now += lead
        for step in range(steps):
            now += cold if epoch == 1 and step < 5 else 1
            eta.end_step(step + 1, now)
            seen.append((epoch, eta.seconds(now, steps if length else None), now))
        reports = epoch % every == 0 or epoch == epochs
        now += 20 * reports
        eta.end_epoch(now, reports)
        now += 2
        if not steps and epoch < epochs:
            seen.append((epoch + 1, eta.seconds(now), now))
    assert eta.seconds(now) == 0
    return [(epoch, estimate, now - at) for epoch, estimate, at in seen]


@pytest.mark.parametrize(
    ("options", "exact_from"),
    [
        ({}, 2),
        ({"cold": 30}, 2),
        ({"lead": 15}, 2),
        ({"length": False}, 2),
        ({"every": 4}, 5),
        ({"every": 20, "epochs": 65}, 21),
        ({"resume_at": 4}, 2),
        ({"steps": 1}, 2),
        ({"steps": 0}, 3),
    ],
)
def test_steady_work_is_foreseen_exactly(options, exact_from):
    seen = [each for each in simulate(**options) if each[0] >= exact_from]
    assert [estimate for _, estimate, _ in seen] == pytest.approx([truth for *_, truth in seen])


def test_the_first_epoch_goes_by_steps_and_needs_a_length():
    assert simulate(cold=30)[9][1] == 9 * 20 - 10
    assert {estimate for epoch, estimate, _ in simulate(length=False) if epoch == 1} == {None}


@settings(derandomize=True, database=None)
@given(st.lists(st.tuples(st.lists(st.floats(0, 9), max_size=8), st.booleans()), max_size=6))
def test_it_is_unknown_or_above_zero_until_the_end(epochs):
    eta, now = TrialEta(len(epochs)), 0.0
    for step_times, reports in epochs:
        eta.begin_epoch(now)
        for step, seconds in enumerate(step_times, 1):
            now += seconds
            eta.end_step(step, now)
            for late in (0, 1000):
                estimate = eta.seconds(now + late, len(step_times))
                assert estimate is None or estimate > 0
        eta.end_epoch(now, reports)
    assert eta.seconds(now) == 0
