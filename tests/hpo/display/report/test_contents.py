import math

import optuna
import pytest
from optuna.trial import TrialState

from trialyard.hpo.display.report import time_plots, value_plots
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


def test_a_paused_trial_has_a_bar_for_each_attempt_in_the_one_timeline(report):
    resumed = {attrs.PAUSED_AT: 1, attrs.ATTEMPTS: [[0, 0, 2], [1, 42, 50]]}
    trials = [
        report.trial(1.0, span=(0, 50), noted={"worker": 1, "seconds": 10}, system_attrs=resumed),
        report.trial(2.0, span=(2, 42), noted={"worker": 0, "seconds": 40}),
        # It was interrupted, and did not note when.
        report.trial(2.0, span=(50, 150), noted={"worker": 0, "seconds": 20}),
    ]
    report.add("demo", trials)
    (timeline,) = (each for each in report().figures if each["traces"][0]["type"] == "bar")
    bars = zip(*map(trace(timeline, "finished").get, ("y", "customdata", "base", "x")), strict=True)
    assert list(bars) == [(0, 0, 0, 2), (0, 1, 2, 40), (1, 0, 42, 8), (2, 2, 50, 20)]
    assert timeline["layout"]["yaxis"]["ticktext"] == ["worker 0", "worker 1", ""]


def test_several_versions_of_the_code_are_shown(report):
    trials = [report.trial(1.0 + n, system_attrs={attrs.CODE_VERSION: n}) for n in (2, 1, 2)]
    report.add("demo", trials)
    page = report()
    assert "1 trial of version 1, 2 trials of version 2. The best trial ran version 1." in page.text
    assert [row[-2] for row in page.tables[0]["rows"]] == [1, 2, 2]


def test_a_flat_best_value_has_an_axis_close_around_it(report):
    report.add("demo", [report.trial(0.98), report.trial(0.99)])
    low, high = report().titled["Lowest value against trials spent"]["layout"]["yaxis"]["range"]
    assert 0.95 < low < 0.98 < high < 1.01


def test_the_winners_seed_a_pruned_trials_best_and_an_infinite_value_are_shown(report):
    pruned = {"state": TrialState.PRUNED, "intermediate_values": {1: 3.0, 2: 2.0, 3: 9.0}}
    trials = [report.trial(9.0, **pruned), report.trial(1.0, noted={"seed": 4711})]
    report.add("demo", [*trials, report.trial(math.inf)])
    page = report()
    assert "in trial 1 with seed 4711" in page.text
    assert [(row[0], row[2]) for row in page.tables[0]["rows"]][:2] == [(1, 1), (0, 2)]
    assert "diverged The objective returned inf. 2" in page.text.partition("Failures by cause")[2]


def test_folds_are_shown_and_a_partial_mean_is_never_the_best(report):
    def trial(value, folds, **fields):
        return report.trial(value, noted={"folds": 3, "fold_values": folds}, **fields)

    report.add(
        "demo", [trial(2.0, [1.0, 2.0, 3.0]), trial(None, [0.5, 1], state=TrialState.PRUNED)]
    )
    page = report()
    assert "2 value, in trial 0 Its 3 folds gave 1, 2, 3." in page.text
    (figure,) = (f for f in page.figures if f["layout"]["xaxis"]["title"]["text"] == "Fold")
    assert trace(figure, "pruned (1)")["y"] == [0.5, 1, None]
    table = page.tables[0]
    folds = [table["texts"][row[table["columns"].index("Folds")][0]] for row in table["rows"]]
    assert folds == ["3/3", "2/3"] and table["rows"][1][2] == 2 - 0.75


def test_several_objectives_show_their_front(report):
    values = [[1, 1], [2, 3], [3, 2], [0, 9]]
    broken = [{}, {}, {}, {"constraints": [1.0]}]
    trials = [
        report.trial(params={"layers": 1}, values=each, system_attrs=noted)
        for each, noted in zip(values, broken, strict=True)
    ]
    reports = {f"{attrs.REPORT}{n}": [n, value] for n, value in enumerate(["0.5", "0.25"])}
    pruned = {"noted": {"objective_0": 4}, "system_attrs": reports | {attrs.REPORTS: 2}}
    trials.append(report.trial(state=TrialState.PRUNED, **pruned))
    report.add("demo", trials, ["cost", "acc"], directions=["minimize", "maximize"])
    page = report()
    assert "2 trials on the Pareto front" in page.text and "confirm" not in page.text
    figure = page.titled["acc (higher is better) against cost (lower is better)"]
    drawn = {each["name"]: each["customdata"] for each in figure["traces"][1:]}
    assert drawn == {"Pareto front": [0, 1], "dominated": [2], "infeasible": [3], "pruned": [4]}
    assert (trace(figure, "pruned")["x"], trace(figure, "pruned")["y"]) == ([4], [0.5])


def test_no_trial_of_the_front_is_left_off_an_axis(report):
    values = [*([n / 100, 10 - n] for n in range(9)), [50, 0]]
    trials = [report.trial(params={"layers": 1}, values=each) for each in values]
    report.add("demo", trials, directions=["minimize"] * 2)
    assert "beyond the axis" not in report().text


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
    monkeypatch.setattr(value_plots, "_MOST_TRIALS", 40)
    monkeypatch.setattr(value_plots, "_MOST_POINTS", 200)
    monkeypatch.setattr(value_plots, "_MOST_MARKERS", 40)
    monkeypatch.setattr(time_plots, "_MOST_BARS", 40)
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
    assert "Mean, 3 seeds" in text and "trialyard confirm --" not in text

    yard.study("train").add_trial(optuna.trial.create_trial(value=-1.0))
    text = report("--dir", yard.dir / "runs").text
    assert "older than trial 3's lead" in text and "trialyard confirm --study train" in text


def test_a_pruned_trials_loss_is_not_drawn_among_accuracies(report):
    curve = {"intermediate_values": {1: 2.5, 2: 2.0}, "noted": {"direction": "minimize"}}
    trials = [report.trial(0.9, **curve), report.trial(2.0, state=TrialState.PRUNED, **curve)]
    report.add("demo", trials, direction="maximize")
    assert [row[2] for row in report().tables[0]["rows"]] == [0.9, None]
