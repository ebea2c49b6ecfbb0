import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from yard import COMMAND, require

from trialyard.hpo.cli import COMMANDS, main
from trialyard.observers.formatting import MAX_SECONDS, parse_duration

seeded = settings(derandomize=True, database=None, deadline=None)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_whose_options_exist(name):
    text = CliRunner().invoke(main, [name, "--help"]).stdout
    examples = [
        line.split(f"trialyard {name}")[-1]
        for line in text.splitlines()
        if f" trialyard {name}" in line
    ]
    assert "Example" in text
    assert examples
    known = {flag for option in main.get_command(None, name).params for flag in option.opts}
    for example in examples:
        words = example.split(" -- ")[0].split()
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known


def test_help_imports_nothing_heavy(yard):
    imports = yard.python("-X", "importtime", "-m", "trialyard", "--help")
    assert all(name in imports.out for name in COMMANDS)
    loaded = {line.rpartition("|")[2].strip() for line in imports.err.splitlines()}
    assert "click" in loaded
    assert not loaded & {"optuna", "sqlalchemy", "numpy", "torch"}


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        ("statsu", "'status'"),
        ("train.py", "'run train.py'"),
        ("run train.py --wokers 2", "--workers"),
        ("run train.py --sampler tep", "'tpe'"),
        ("export --fromat csv", "--format"),
    ],
)
def test_a_slip_suggests_the_right_word(words, meant):
    result = CliRunner().invoke(main, words.split())
    assert result.exit_code == 2
    assert meant in result.output.partition("Did you mean")[2]


def test_a_mistyped_study_suggests_the_right_one(desk):
    desk.new_study()
    desk.storage.create_new_study(desk.study.directions, "resnet-sweep")
    said = desk("best", "--study", "resnet-swep", code=2).output
    assert "Did you mean 'resnet-sweep'?" in said


@pytest.mark.slow
def test_completion_in_bash(desk):
    require(shutil.which("bash"), "bash")
    desk.storage.create_new_study(desk.study.directions, "vision")
    lines = ["ex", "run t.py --wor", "run t.py --sampler t", f"best --dir {desk.dir} --study vi"]
    script = f"PATH={shlex.quote(str(Path(COMMAND[0]).parent))}:$PATH\n"
    script += 'eval "$(_TRIALYARD_COMPLETE=bash_source trialyard)"\n'
    for line in lines:
        script += f"COMP_WORDS=(trialyard {line}); COMP_CWORD={len(line.split())}; COMPREPLY=()\n"
        script += '_trialyard_completion trialyard; echo "${COMPREPLY[@]}"\n'
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["export", "--workers", "tpe", "vision"]


@seeded
@given(st.tuples(*[st.integers(0, 999)] * 4).filter(any), st.sampled_from(["", " "]), st.booleans())
def test_a_duration_is_the_sum_of_its_parts(parts, gap, upper):
    text = gap.join(f"{count}{unit}" for count, unit in zip(parts, "dhms", strict=True) if count)
    days, hours, minutes, seconds = parts
    total = ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    assert parse_duration(text.upper() if upper else text) == total


@seeded
@given(st.floats(0, MAX_SECONDS, exclude_min=True))
def test_a_bare_number_is_seconds(seconds):
    assert parse_duration(repr(seconds)) == parse_duration(f"{seconds!r}s") == seconds


@seeded
@given(st.text() | st.text("0123456789.e-dhms "))
def test_any_text_is_a_duration_in_range_or_an_error_that_quotes_it(text):
    try:
        assert 0 < parse_duration(text) <= MAX_SECONDS
    except ValueError as error:
        assert repr(text) in str(error)


@pytest.mark.parametrize(
    "text",
    ["0", "-5", "nan", "inf", "1h30", "5ms", "1,5h", "1.2.3s", "1:30", "1" + " " * 200 + "x"],
)
def test_no_duration(text):
    with pytest.raises(ValueError, match=r"not a duration|out of range"):
        parse_duration(text)
