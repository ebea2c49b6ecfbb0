import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from trialyard.hpo.errors import UsageError
from trialyard.hpo.study.enqueue import parse_words
from trialyard.hpo.study.param_values import KnownParams, spell

QUEUE = [
    {"lr": 0.001, "batch_size": 1024, "optimizer": "sgd", "momentum": 0.3, "bias": True},
    {"lr": 1.0, "batch_size": 32, "optimizer": "Adadelta é", "bias": False},
]
CLEAN = "lr,batch_size,optimizer,momentum,bias\n0.001,1024,sgd,0.3,True\n1,32,Adadelta é,,False\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons and decimal commas": GERMAN,
    "thousands": GERMAN.replace("1024", "1.024"),
    "quoted commas": CLEAN.replace("1024", '"1,024"').replace("0.3", '"0,3"'),
    "sep line": f"sep=;\r\n{GERMAN}",
    "title": f"Ideas, for Monday;;;;\n;;;;\n{GERMAN}",
    "title that is a name": f"Optimizer\n{CLEAN}",
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,,\n\n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "padded": CLEAN.replace(",", " , "),
    "cased": CLEAN.upper().replace("BATCH_SIZE", "Batch Size"),
    "formatted": CLEAN.replace("0.001", "1.00E-03").replace("0.3", "30%").replace("32", "32.0"),
    "yes and no": CLEAN.replace("True", "yes").replace("False", "0"),
    "header again": CLEAN.replace("True\n", f"True\n{CLEAN.splitlines()[0]}\n"),
    "Optuna's data frame": (
        ",number,value,datetime_start,params_lr,params_batch_size,params_optimizer,"
        "params_momentum,params_bias,user_attrs_memo,state\n"
        "0,0,0.5,2026-01-02 03:04:05,0.001,1024.0,sgd,0.3,True,x,COMPLETE\n"
        "1,1,,2026-01-02 03:04:06,1.0,32.0,Adadelta é,,False,,FAIL\n"
    ),
    "JSON": json.dumps(QUEUE, indent=2),
    "JSON in UTF-16": json.dumps(QUEUE).encode("utf-16"),
    "JSON Lines": "\r\n\r\n".join(map(json.dumps, QUEUE)),
    "JSON, wrapped": json.dumps({"trials": QUEUE}),
    "JSON with null and text": json.dumps(
        [QUEUE[0] | {"lr": "1e-3"}, QUEUE[1] | {"momentum": None}]
    ),
}


@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_same_queue(desk, way):
    desk.enqueue(SAVED[way])
    assert repr(desk.queue()) == repr(QUEUE)  # 1.0 is not 1.


@pytest.mark.parametrize(
    ("data", "queue"),
    [
        ("lr\n0,5\n", [{"lr": 0.5}]),
        ("scale;lr\n1,234;0,5\n", [{"scale": 1.234, "lr": 0.5}]),
        ("scale;lr\n1.234;0,5\n", [{"scale": 1234.0, "lr": 0.5}]),
        ("scale,lr\n1.234,1\n", [{"scale": 1.234, "lr": 1.0}]),
        ("clip,lr\nNone,\n,1\n1.0,\n", [{"clip": None}, {"lr": 1.0}, {"clip": 1}]),
        ('layers\n"(64, 32)"\n[64]\n', [{"layers": [64, 32]}, {"layers": [64]}]),
        ('{"clip": null}', [{"clip": None}]),
    ],
)
def test_what_a_cell_means(desk, data, queue):
    desk.enqueue(data)
    assert repr(desk.queue()) == repr(queue)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("Title\n\nlr\n0.1\n2\n", "row 5, column 'lr': '2' is out of its range, 1e-05 to 1.0"),
        ("batch_size\n17\n", "16 to 4096 in steps of 16"),
        ("momentum\n0.35\n", "in steps of 0.1"),
        ("batch_size\n32.5\n", "row 2, column 'batch_size': '32.5' is not a whole number"),
        ("lr\nnan\n", "'nan' is not a number"),
        ("lr\n1e9999\n", "is not a number"),
        ("scale;lr\n1,234;1\n", "row 2, column 'scale': '1,234' could be 1.234 or 1234"),
        ("optimizer\nadamw\n", "row 2, column 'optimizer': 'adamw' is not among its choices"),
        ("lr,momentun\n0.1,0.1\n", "row 1, column 'momentun'"),
        ("lr,momentun\n0.1,0.1\n", "Did you mean 'momentum'?"),
        ("lr,LR\n0.1,0.2\n", "an earlier column holds 'lr' too"),
        ("lr,momentum\n0,1,0,2\n", "row 2, column 3"),
        (",lr\n0.3,0.1\n", "row 2, column 1"),
        ("0.1,32\n0.2,64\n", "Put a row of the parameters' names first"),
        ("lr\n", "holds no parameters"),
        ("", "holds no parameters"),
        ('[{"lr": 0.1}, {"lr": true}]', "row 2, column 'lr': True is not a number"),
        ('{"lr": 0.1}\n{"lr": }', "line 2, column 8"),
        ('{"lr": 0.1, "lr": 0.2}', "'lr' twice"),
        ("[1, 2]", "row 1: 1 is no object"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        (b"PK\x03\x04\x14\x00", "a workbook (.xlsx"),
        (b"\x89PNG\r\n\x1a\n\0\0", "not text"),
        pytest.param("lr\n" + "0.1\n" * 10_001, "more than 10,000 rows", id="long"),
        pytest.param("lr\n" + " " * 10_000_000, "larger than 10 MB", id="large"),
    ],
)
def test_a_fault_is_named_and_nothing_is_queued(desk, data, message):
    said = desk.enqueue(data, code=2).stderr
    assert message in said
    assert "ideas.csv" in said
    assert desk.queue() == []


def test_words_get_their_types_on_each_database(any_desk):
    said = any_desk("enqueue", "LR=1", "batch_size=6.4e1", "bias=false", "layers=64,32").stdout
    assert said == "Queued trial 1: lr=1.0, batch_size=64, bias=False, layers=(64, 32)\n"
    assert any_desk.queue() == [{"lr": 1.0, "batch_size": 64, "bias": False, "layers": [64, 32]}]
    assert any_desk("export").stdout.splitlines()[2].startswith("1,waiting,,,1.0,64,")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["ideas.csv"], "A file needs --from"),
        (["lr="], "it has no value"),
        (["lr=0.1", "lr=0.2"], "given twice"),
        (["scale=1,234"], "could be 1.234 or 1234"),
        ([], "Give either"),
    ],
)
def test_bad_words(desk, words, message):
    assert message in desk("enqueue", *words, code=2).stderr
    assert desk.queue() == []


def test_unchecked_allows_what_no_trial_has_had(desk):
    desk("enqueue", "--unchecked", "lr=2", "optimizer=lion", "depth=3")
    assert repr(desk.queue()) == repr([{"lr": 2.0, "optimizer": "lion", "depth": 3}])


def test_a_range_that_varies_allows_all_that_it_has_covered(desk):
    desk.add({"lr": 2.0}, {"lr": FloatDistribution(0.5, 3.0, log=True)})
    desk("enqueue", "lr=2.5")
    assert "1e-05 to 3.0" in desk("enqueue", "lr=4", code=2).stderr


def test_values_queued_before_any_trial_get_their_types_in_the_trial(yard):
    yard.write(
        "train.py",
        """
        def objective(trial):
            got = [
                trial.suggest_float("lr", 0, 1),
                trial.suggest_int("width", 1, 99),
                trial.suggest_categorical("code", ["7", "8"]),
                trial.suggest_categorical("layers", [(8,), (8, 4)]),
            ]
            trial.set_user_attr("got", repr(got))
            return 0
        """,
    )
    yard.python(
        "-c", "import optuna; optuna.create_study(study_name='train', storage='sqlite:///a.db')"
    )
    yard.env["TRIALYARD_STORAGE"] = yard.url = f"sqlite:///{yard.dir}/a.db"
    said = yard("enqueue", "lr=1", "width=64.0", "code=8", "layers=(8,4)").err
    assert "nothing was checked" in said
    yard("run", "train.py", "--trials", 1)
    assert yard.trials()[0].user_attrs["got"] == "[1.0, 64, '8', (8, 4)]"
    assert "use --trials 2" in yard("enqueue", "lr=0").err


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.text(min_size=1),
    st.one_of(
        st.floats(-1e300, 1e300).map(lambda x: (x, FloatDistribution(-1e300, 1e300))),
        st.integers(-(2**60), 2**60).map(lambda n: (n, IntDistribution(-(2**60), 2**60))),
        st.text().map(lambda text: (text, CategoricalDistribution([None, True, 2, text]))),
    ),
)
def test_a_word_gives_its_value_back(name, drawn):
    value, distribution = drawn
    parsed = parse_words([f"{name}={spell(value)}"], KnownParams([(name, distribution)]))
    assert repr(parsed) == repr({name: value})


@pytest.mark.parametrize(("word", "value"), [("none", "none"), ("None", None), ("null", None)])
def test_a_choice_that_is_spelled_like_none_is_told_from_it(word, value):
    known = KnownParams([("norm", CategoricalDistribution([None, "none"]))])
    assert parse_words([f"norm={word}"], known) == {"norm": value}


@settings(derandomize=True, database=None, deadline=None)
@given(st.text() | st.text("0123456789.,e-+% ()[]'\""))
def test_any_word_is_a_value_in_range_or_a_refusal(text):
    try:
        value = parse_words([f"n={text}"], KnownParams([("n", IntDistribution(0, 1000))]))["n"]
    except UsageError as error:
        assert str(error).startswith(("'n=", '"n='))
    else:
        assert type(value) is int
        assert 0 <= value <= 1000


def test_a_retry_keeps_the_attributes_that_the_trial_was_queued_with(desk):
    desk.study.add_trial(create_trial(state=TrialState.FAIL, user_attrs={"fold": 2}))
    desk("retry", "1")
    assert desk.study.trials[2].user_attrs["fold"] == 2


def test_a_table_above_the_header_is_not_dropped_silently(yard):
    yard.write("tune.py", "objective = lambda t: sum(t.suggest_int(n, 0, 9) for n in 'abc')")
    yard("run", "tune.py", "--direction=minimize", "--trials=1")
    yard.write("two.csv", "a,b\n1,5\n2,6\n\na,b,c\n3,4,1\n")
    assert "rows 1 and 5" in yard("enqueue", "--from", "two.csv", code=2).err
    assert len(yard.trials()) == 1
