import csv
import io
import json
import math

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

pytestmark = pytest.mark.filterwarnings("ignore:Choices for a categorical")

AWKWARD = ["", " ", "None", "true", "1", "1,5", "=1+1", "-x", "a;=b", '"a"', "(1,)", "\0", "a\r\nb"]
NAMES = [
    "number",
    "value",
    "params",
    "params_x",
    "x",
    "X",
    " x",
    "=x",
    '"x"',
    "a,b;c",
    "7",
    "",
    "\n",
]
texts = st.sampled_from(AWKWARD) | st.text(max_size=6)
scalars = st.none() | st.booleans() | st.integers(-9, 9999) | st.floats(allow_nan=False) | texts
choices = st.lists(scalars | st.tuples(st.integers(), texts), min_size=1, max_size=4, unique=True)
kinds = st.one_of(
    st.just((FloatDistribution(-1e9, 1e9), st.floats(-1e9, 1e9) | st.just(1.234))),
    st.just((IntDistribution(-(10**9), 10**9), st.integers(-(10**9), 10**9))),
    choices.map(lambda some: (CategoricalDistribution(some), st.sampled_from(some))),
)


@st.composite
def studies(draw):
    names = st.sampled_from(NAMES) | st.text(max_size=6)
    space = draw(st.dictionaries(names, kinds, min_size=1, max_size=4))
    row = st.fixed_dictionaries({}, optional={name: kind[1] for name, kind in space.items()})
    rows = draw(st.lists(row.filter(bool), min_size=1, max_size=3))
    return {name: kind[0] for name, kind in space.items()}, rows


def as_stored(rows):
    # SQLite has no negative zero.
    return json.dumps(rows, sort_keys=True).replace("-0.0,", "0.0,").replace("-0.0}", "0.0}")


@pytest.mark.parametrize("form", ["csv", "json"])
@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(study=studies())
@example(study=({"x": CategoricalDistribution(AWKWARD)}, [{"x": text} for text in AWKWARD]))
@example(
    study=({name: IntDistribution(0, 99) for name in NAMES}, [{n: i for i, n in enumerate(NAMES)}])
)
@example(
    study=({"x": CategoricalDistribution([math.inf, None, "None"])}, [{"x": math.inf}, {"x": None}])
)
def test_enqueue_reads_an_export_back(shared_desk, form, study):
    desk, (space, rows) = shared_desk, study
    desk.new_study(None)
    for row in rows:
        desk.add(row, space)
    exported = desk("export", "--format", form).stdout_bytes
    desk("enqueue", "--from", "-", input=exported)
    assert as_stored(desk.queue()) == as_stored(rows)
    if "Infinity" not in as_stored(rows):
        desk.new_study(None)  # It knows no parameter, so the file alone must say what each holds.
        desk("enqueue", "--from", "-", input=exported)
        assert as_stored(desk.queue()) == as_stored(rows)


def test_every_trial_is_there(desk):
    desk.new_study(None)
    noted = {"yard:outcome": "plateau", "yard:best_epoch": 4, "yard:epoch": 9, "yard:seconds": 1.5}
    desk.add({"lr": 0.1}, values=[-math.inf], user_attrs=noted | {"memo": "hi", "yard:seed": 7})
    failure = {"yard:outcome": "oom", "yard:error": "No room", "yard:seconds": 2}
    desk.add({"bias": True}, values=None, state=TrialState.FAIL, user_attrs=failure)
    desk.study.enqueue_trial({"depth": 3})
    assert desk("export").stdout.splitlines() == [
        "number,state,outcome,value,params_lr,params_bias,params_depth,"
        "best_epoch,epochs,seconds,reason,best_value,seed,feasible,code_version,attrs_memo",
        "0,complete,plateau,-inf,0.1,,,4,9,1.5,,,7,True,,hi",
        "1,failed,oom,,,True,,,,2,No room,,,,,",
        "2,waiting,,,,,3,,,,,,,,,",
    ]
    first, *others = json.loads(desk("export", "--format", "json").stdout)
    assert first == {
        **{"number": 0, "state": "complete", "outcome": "plateau", "value": "-inf"},
        **{"params": {"lr": 0.1}, "best_epoch": 4, "epochs": 9, "seconds": 1.5, "reason": None},
        "best_value": None,
        "user_attrs": {"memo": "hi"},
        **{"seed": 7, "feasible": True, "code_version": None, "metrics": {}},
    }
    assert [trial["params"] for trial in others] == [{"bias": True}, {"depth": 3}]


@pytest.mark.parametrize("separator", ",;\t")
def test_formulas_stay_text(desk, separator):
    formulas = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", "\r=1", " =1", "a;=1", "a\t=1", "\x1b[2J"]
    desk.new_study(None)
    for text in formulas:
        space = {text: CategoricalDistribution([text])}
        desk.add(
            {text: text}, space, user_attrs={"yard:reason": text, "yard:outcome": text, text: text}
        )
    exported = desk("export").stdout
    cells = [cell for row in csv.reader(io.StringIO(exported), delimiter=separator) for cell in row]
    assert not [cell for cell in cells if cell.strip().startswith(tuple("=+-@"))]
    assert "\x1b" not in exported


def test_more_trials_than_one_batch(desk):
    desk.enqueue("batch_size\n" + "32\n" * 1100)
    numbers = [trial["number"] for trial in json.loads(desk("export", "--format", "json").stdout)]
    assert numbers == list(range(1101))


def test_top_is_in_the_studys_direction(desk):
    desk.new_study(None, direction="maximize")
    for value in (0.2, 0.9, 0.5):
        desk.add({"lr": value}, values=[value])
    assert json.loads(desk("best", "--json").stdout)["number"] == 1
    top = desk("best", "--top", "2", "--json").stdout
    assert [trial["value"] for trial in json.loads(top)] == [0.9, 0.5]
    assert desk("best", "--top", "9").stdout.count("Trial") == 3
    desk("enqueue", "--from", "-", input=top)
    assert desk.queue() == [{"lr": 0.9}, {"lr": 0.5}]


def test_several_objectives_give_the_pareto_front(desk):
    study = desk.new_study(None, directions=["minimize", "maximize"])
    for values in ([1, 1], [2, 3], [2, 2], [3, 3], [0, 0]):
        desk.add({"lr": 0.1}, values=values)
    front = [trial["number"] for trial in json.loads(desk("best", "--json").stdout)]
    assert front == [4, 0, 1]
    assert sorted(front) == [trial.number for trial in study.best_trials]
    assert desk("export").stdout.startswith("number,state,outcome,values_0,values_1,params_lr")


def test_no_best_yet(desk):
    desk.new_study(None)
    assert "is complete yet" in desk("best", code=2).stderr
    assert json.loads(desk("export", "--format", "json").stdout) == []


def test_a_trial_that_is_pruned_before_its_constraint_is_not_called_feasible(desk):
    desk.new_study(None, directions=["minimize"])
    for constraint in (-1.0, None):
        trial = desk.study.ask()
        if constraint is not None:
            trial.set_constraint("size", constraint)
        desk.study.tell(trial, state=TrialState.PRUNED)
    exported = json.loads(desk("export", "--format", "json").stdout)
    assert [trial["feasible"] for trial in exported] == [True, None]
