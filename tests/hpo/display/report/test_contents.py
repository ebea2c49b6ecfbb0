import math

import optuna
import pytest
from optuna.trial import TrialState

from trialyard.hpo.display.report import curve_plot, parameter_plots, timeline_plot
from trialyard.storage import attrs

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def trace(figure, name):
    return next(each for each in figure["traces"] if each.get("name") == name)


def test_it_leads_with_the_answer(report):
    trials = report.varied()
    report.add("demo", trials, ["loss"])
    best = min((t for t in trials if t.state is TrialState.COMPLETE), key=lambda t: t.value)
    text = report().text
    in_order = [
        f"{best.value:.6g} loss, in trial {trials.index(best)}",
        f"The baseline, trial 0, gave 4. Trial {trials.index(best)} is better by",
        f"lr {best.params['lr']:.6g} 0.0001",
        "trialyard confirm FILE --study demo",
        "crowd the upper bound of lr",
        "with layers of 4 or more ran out of memory",
        *("Best value so far", "Learning curves", "Value against each parameter"),
        *("Parameter importance lr", "Workers' timeline", "Failures by cause", "All trials"),
    ]
    places = [text.index(phrase) for phrase in in_order]
    assert places == sorted(places)
    assert text.count("OutOfMemoryError") == 1


def test_a_small_study_gets_no_all_clear(report):
    (trial,) = report.varied(1)
    trial.intermediate_values = {}
    report.add("demo", [trial])
    assert "too few results to advise on" in report().text


def test_each_parameter_has_its_own_scale(report):
    report.add("demo", trials := report.varied())
    axes = {title: figure["layout"]["xaxis"] for title, figure in report().titled.items()}
    assert (axes["lr"]["type"], axes["layers"]["dtick"]) == ("log", 1)
    space = trials[0].distributions["lr"]
    assert 10 ** axes["lr"]["range"][0] < space.low < space.high < 10 ** axes["lr"]["range"][1]
    assert axes["optimizer"]["ticktext"] == ["adam", "sgd", "None"]
    having = sum("momentum" in trial.params for trial in trials)
    assert axes[f"momentum (in {having} of 60 trials)"]["type"] == "linear"


def test_the_best_value_is_charged_for_all_work_before_it(report):
    def trial(value, epochs, span, **fields):
        noted = {"epoch": epochs, "seconds": 2 * epochs}
        return report.trial(value, span=span, noted=noted, **fields)

    paused = {"state": TrialState.PRUNED, "system_attrs": {attrs.PAUSED_AT: 2}}
    trials = [
        trial(1.0, 10, (0, 60), system_attrs={attrs.PAUSED_AT: 1}),
        trial(0.1, 2, (2, 99), **paused),
        trial(3.0, 10, (6, 26)),
        trial(0.5, 10, (60, 80), system_attrs={"constraints": [1.0]}),
    ]
    report.add("demo", trials)
    page = report()
    line = trace(page.titled["Lowest value against epochs spent"], "best so far")
    assert (line["x"], line["y"]) == ([12, 22, 32], [3, 1, 1])
    assert trace(page.titled["Lowest value against time spent"], "best so far")["x"] == [24, 44, 64]
    assert "1 value, in trial 0" in page.text and "1 infeasible" in page.text


def test_a_paused_trial_is_not_drawn_over_its_workers_other_trials(report):
    resumed = {"system_attrs": {attrs.PAUSED_AT: 1}}
    trials = [
        report.trial(1.0, span=(0, 50), noted={"worker": 0, "seconds": 10}, **resumed),
        report.trial(2.0, span=(2, 42), noted={"worker": 0, "seconds": 40}),
        report.trial(2.0, span=(50, 150), noted={"worker": 0, "seconds": 20}),  # Interrupted.
    ]
    report.add("demo", trials)
    plots = report().titled
    whole = trace(plots["Trials that ran without a break"], "finished")
    assert (whole["customdata"], whole["base"], whole["x"]) == ([1], [2], [40])
    apart = trace(plots["Trials that were paused or interrupted"], "finished")
    assert (apart["customdata"], apart["x"]) == ([0, 2], [10, 20])


def test_several_objectives_show_their_front(report):
    values = [[1, 1], [2, 3], [3, 2], [0, 9]]
    broken = [{}, {}, {}, {"constraints": [1.0]}]
    trials = [
        report.trial(params={"layers": 1}, values=each, system_attrs=noted)
        for each, noted in zip(values, broken, strict=True)
    ]
    report.add("demo", trials, ["cost", "acc"], directions=["minimize", "maximize"])
    page = report()
    assert "2 trials on the Pareto front" in page.text and "confirm" not in page.text
    figure = page.titled["acc (higher is better) against cost (lower is better)"]
    drawn = {each["name"]: each["customdata"] for each in figure["traces"]}
    assert drawn == {"Pareto front": [0, 1], "dominated": [2], "infeasible": [3]}


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        (None, "No trial has ended."),
        ({"state": TrialState.RUNNING, "intermediate_values": {1: 0.5}}, "not ended (1 running)"),
        ({"state": TrialState.WAITING, "noted": {"outcome": "paused"}}, "not ended (1 paused)"),
        ({"state": TrialState.FAIL}, "No reason was stored."),
        (
            {"state": TrialState.PRUNED, "intermediate_values": {1: math.nan}},
            "No trial is complete",
        ),
        ({"value": 1.0, "system_attrs": {"constraints": [2.0]}}, "No complete trial meets the"),
    ],
)
def test_a_study_without_a_winner_says_why(report, fields, phrase):
    report.add("demo", [report.trial(params={"lr": 0.01}, **fields)] if fields else [])
    text = report().text
    assert phrase in text and "No best setting yet" in text
    assert "No parameter importance is shown: that takes 12 trials" in text


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
def test_values_that_are_not_finite_or_huge_do_not_spoil_the_plots(report, direction):
    odd = [math.inf, -math.inf, 1.7e308, -1.7e308, 1e30, -1e30]
    trials = [
        report.trial(value, {"lr": 0.01}, intermediate_values={1: math.nan, 2: value, 3: 1.0})
        for value in odd
    ]
    report.add("demo", report.varied(30) + trials, direction=direction)
    page = report()
    assert "inf value, in trial" in page.text and "leave a gap" in page.text
    assert {"inf", "-inf"} <= set(page.tables[0]["texts"])


def test_one_exploded_loss_does_not_flatten_the_others(report):
    report.add("demo", [*report.varied(30), report.trial(1e9, {"lr": 0.01})])
    page = report()
    assert page.titled["lr"]["layout"]["yaxis"]["range"][1] < 10
    assert "1 far worse value lies beyond the axis" in page.text


def test_studies_are_ranked_only_if_their_goals_agree(report):
    for name, value, direction in (("a", 2.0, "minimize"), ("b", 1.0, "minimize")):
        report.add(name, [report.trial(value)], ["loss"], direction=direction)
    report.add("c", [report.trial(0.9)], ["acc"], direction="maximize")
    report.add("d", [report.trial(values=[1, 2])], directions=["minimize"] * 2)
    report.add("e", [], ["loss"])
    assert "3 studies compared b reached the best loss, 1." in report("a", "b", "e", "a").text
    page = report("b", "c", "d", "--study", "a")
    assert "4 studies compared These studies differ" in page.text and len(page.tables) == 4
    shared = [figure for figure in page.figures if figure["study"] is None]
    assert [{each["name"] for each in figure["traces"]} for figure in shared] == [{"a", "b"}] * 2


def test_whatever_is_thinned_is_said_and_the_best_stays(report, monkeypatch):
    report.add("demo", report.varied(240))
    assert "To stay quick" not in report().text
    monkeypatch.setattr(curve_plot, "_MOST_CURVES", 40)
    monkeypatch.setattr(curve_plot, "_MOST_POINTS", 200)
    monkeypatch.setattr(parameter_plots, "_MOST_POINTS", 40)
    monkeypatch.setattr(timeline_plot, "_MOST_BARS", 40)
    page = report()
    for phrase in ("curves: the best", "evenly spaced", "of 240 trials: the best", "share a bar"):
        assert phrase in page.text
    assert trace(page.titled["lr"], "best")["customdata"] == page.tables[0]["rows"][0][:1]
    assert len(page.tables[0]["rows"]) == 240


def test_what_confirm_found_is_shown_and_so_is_a_later_leader(report, yard):
    script = """
        import random

        def objective(trial):
            return trial.suggest_float("x", 0, 1) + random.random() / 100
    """
    yard.write("train.py", script)
    yard("run", "train.py", "--direction=minimize", "--trials=3", "--baseline", "x=0.9")
    yard("confirm", "train.py", "--top=2", "--seeds=3")
    text = report("--dir", yard.dir / "runs").text
    assert "The baseline, trial 0" in text and "has the best mean" in text
    assert "Mean, 3 seeds" in text and "trialyard confirm FILE" not in text

    yard.study("train").add_trial(optuna.trial.create_trial(value=-1.0))
    text = report("--dir", yard.dir / "runs").text
    assert "older than trial 3's lead" in text and "trialyard confirm FILE" in text
