"""Sweep files as people type them, and as editors save them."""

import optuna
import pytest

from trialyard.hpo.errors import UsageError
from trialyard.hpo.study.config import Target
from trialyard.hpo.study.sweep import read_sweep

SWEEP = """\
command: echo --lr {lr} --width {width}
monitor: val_acc
direction: maximize
parameters:
  lr: {low: 1e-4, high: 1e-1, log: true}
  width: [32, 64]
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def from_text(text):
        file = tmp_path / "sweep.yaml"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_sweep(Target(file=file))

    return from_text


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + SWEEP.replace("\n", "\r\n"),
        SWEEP.encode("utf-16"),
        f"---\n{SWEEP}patience:\n---\n",
        SWEEP.replace(" --width", "\n  --width"),
        SWEEP.replace(" --width", " \\\n  --width"),
        SWEEP.replace("echo", ">\n  echo").replace(" --width", " \\\n  --width"),
        SWEEP.replace("echo", "|\n  echo").replace(" --width", " \\\r\n    --width"),
        SWEEP.replace("echo --lr {lr} --width {width}", "[echo, --lr, '{lr}', --width, '{width}']"),
        SWEEP.replace("{low: 1e-4, high: 1e-1,", "{<<: &r {low: .0001, high: '1.0E-1'},"),
    ],
)
def test_the_same_sweep_in_another_form(read, text):
    assert read(text) == read(SWEEP)


def test_choices_have_their_types_and_reach_the_program_as_typed(read):
    typed = "[1e-4, 32, no, off, none, true, null, '64', 007, 3.10, '']"
    choices = read(SWEEP.replace("[32, 64]", typed)).parameters["width"]
    values = [1e-4, 32, "no", "off", "none", True, None, "64", "007", 3.1, ""]
    assert list(map(repr, choices.values)) == list(map(repr, values))
    assert " ".join(choices.texts) == "1e-4 32 no off none true null 64 007 3.10 "


@pytest.mark.parametrize(
    ("typed", "kind"),
    [
        ("{low: 1, high: 1_000, log: yes}", int),
        ("{low: 0, high: 8, step: 2}", int),
        ("{low: 0, high: 1, step: 0.25}", float),
        ("{low: 0.0, high: 1}", float),
    ],
)
def test_whole_numbers_give_integers(read, typed, kind):
    trial = optuna.create_study().ask()
    text = read(SWEEP.replace("[32, 64]", typed)).parameters["width"].suggest(trial, "width")
    assert type(trial.params["width"]) is kind and kind(text) == trial.params["width"]


BOMB = "".join(f"k{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}*a{n}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("old", "new", "line", "said"),
    [
        ("monitor", "moniter", 2, "Did you mean 'monitor'"),
        ("log: true", "lgo: true", 5, "'lgo' is unknown"),
        ("low: 1e-4", "low:1e-4", 5, "space after the colon"),
        ("{width}", "{width} {depth}", 1, "{depth} names no parameter"),
        ("{lr} ", "{lr:.3f} ", 1, "Write {lr}"),
        ("{width}", "${width}", 6, "never uses 'width'"),
        ("1e-4", "0.5", 5, "is above high"),
        ("1e-4", "0", 5, "above 0"),
        ("1e-4", "tiny", 5, "must be a number"),
        (
            "[32, 64]",
            "{low: 0, high: 1}",
            6,
            "low: 0.0 for any number from 0 to 1, or the list [0, 1]",
        ),
        ("[32, 64]", "32, 64", 6, "as a list"),
        ("[32, 64]", "[1, true]", 6, "same value"),
        ("[32, 64]", "[]", 6, "no choices"),
        ("[32, 64]", "[32, 64", 6, "not YAML"),
        ("[32, 64]", "!!python/object/apply:print [1]", 6, "tag"),
        ("[32, 64]", "&a [*a]", 6, "100 kB"),
        ("[32, 64]", "[" * 5000, 6, "nested"),
        ("  width", "\twidth", 6, "tabs"),
        ("  width", "  lr", 6, "second time"),
        ("echo", "no-such-program", 1, "was not found"),
        ("echo", "sh trian.sh", 1, "'trian.sh' does not exist"),
        ("echo", "A=1 echo", 1, "Put env before"),
        ("echo", "cd x && echo", 1, "No shell"),
        ("echo", "echo 'a", 1, "never closed"),
        ("--lr", "–lr", 1, "typographic"),
        ("maximize", "up", 3, "minimize or maximize"),
        ("direction: maximize", "patience: 0", 3, "from 1 up"),
        ("direction: maximize", "pattern: 'acc'", 3, "one group"),
        ("direction: maximize", "weights: ../best.pt", 3, "within {dir}"),
        ("direction: maximize", "source: {dir}/m.csv", 3, "single quotes"),
        ("direction: maximize", "resume: --from {dri}/a", 3, "Write {dir}"),
        ("direction: maximize", "inputs: [sweep.yaml]", 3, "Add cwd"),
        ("direction: maximize", "cwd: {dir}\ninputs: [dta]", 4, "'dta' is no file"),
        ("direction: maximize", "cwd: nowhere", 3, "a folder that exists"),
        ("direction: maximize", "decimal: comma", 3, "decimal must be"),
        ("[32, 64]", "[[1, 2], [1, 2.0]]", 6, "same value"),
        ("[32, 64]", "[[[1]]]", 6, "one value"),
        ("command", f"k0: &a0 lol\n{BOMB}command", 6, "aliases"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_is_refused_with_its_line(read, old, new, line, said):
    with pytest.raises(UsageError, match=f"^sweep.yaml, line {line}: ") as refusal:
        read(SWEEP.replace(old, new, 1))
    assert said in str(refusal.value)


def test_a_sweep_knows_whether_its_trials_share_a_folder_and_what_its_source_is(read, tmp_path):
    for name in ("train.py", "conf.yaml", "table.csv", "last.pt"):
        (tmp_path / name).touch()
    text = SWEEP.replace("echo", "echo train.py --conf=conf.yaml table.csv last.pt")
    own = read(text + "cwd: '{dir}'\nresume: --from last.pt")
    assert [read(text).shares_folder, own.shares_folder] == [True, False]
    assert not read(SWEEP.replace("echo", "echo --out={dir}")).shares_folder
    assert [file.name for file in read(text).source_files] == ["train.py", "conf.yaml"]
    assert [file.name for file in own.source_files] == ["train.py", "conf.yaml"]
    (tmp_path / "src").mkdir()
    for name in ("net.py", "rows.csv"):
        (tmp_path / "src" / name).touch()
    linking = read(SWEEP + "cwd: '{dir}'\ninputs: [src, conf.yaml, table.csv]")
    assert [file.name for file in linking.source_files] == ["net.py", "conf.yaml"]


def test_a_choice_is_not_put_into_a_shells_script(read):
    text = SWEEP.replace("64]", "'a; b']").replace("echo --lr {lr} --width {width}", "COMMAND")
    with pytest.raises(UsageError, match="as code"):
        read(text.replace("COMMAND", "sh -c 'echo {lr} {width}'"))
    read(text.replace("COMMAND", """sh -c 'echo {lr} "$1" | cat' sh {width}"""))


@pytest.mark.parametrize(
    ("data", "said"),
    [(b"", "empty"), (b"#" * 100_001, "100 kB"), (b"a: \xe9\n", "UTF-8"), (b"- a", "has keys")],
    ids=["empty", "large", "latin-1", "list"],
)
def test_what_is_no_sweep_file(read, data, said):
    with pytest.raises(UsageError, match=said):
        read(data)
