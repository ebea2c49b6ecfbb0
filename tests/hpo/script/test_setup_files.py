"""A set-up that runs in every worker, and at every restart, loses nothing that trials wrote."""

import sqlite3
from contextlib import closing

import pytest
from tuning import script, the_warning, warnings_of
from yard import wait_until

APPEND = 'with open("out/rows.csv", "a") as f: f.write(f"{trial.number}\\n")'
HEADER = 'Path("out/rows.csv").write_text("header\\n")'
# The set-up, a trial's write, and whether a restart is told that the set-up was passed over.
WAYS = {
    "opened with w": (HEADER, APPEND, False),
    "held open": (
        'held = open("out/rows.csv", "w"); print("header", file=held)',
        "print(trial.number, file=held)",
        False,
    ),
    "another program appends": (HEADER, 'os.system(f"echo {trial.number} >> out/rows.csv")', False),
    "removed": (
        'Path("out/rows.csv").unlink(missing_ok=True)\n'
        'print("header", file=open("out/rows.csv", "a"))',
        APPEND,
        False,
    ),
    "folder cleared": (f'shutil.rmtree("out"); os.mkdir("out"); {HEADER}', APPEND, True),
    "replaced": (
        'Path("a").write_text("header\\n"); os.replace("a", "out/rows.csv")',
        APPEND,
        False,
    ),
}
BODY = """
os.makedirs("out", exist_ok=True)
if Path("loaded").exists() and "late" in os.environ:
    until(lambda: Path("written").exists())
Path("loaded").touch()
{}
def objective(trial):
    {}
    Path("written").touch()
    return meet(trial)
optuna.create_study({}).optimize(objective, n_trials=4)
"""


def rows(yard):
    header, *numbers = (yard.dir / "out/rows.csv").read_text().split()
    return [header, *sorted(numbers)]


@pytest.mark.parametrize("way", WAYS)
def test_no_row_is_lost_to_a_late_worker_or_a_restart(yard, way):
    setup, write, is_told = WAYS[way]
    script(yard, BODY.format(setup, write, ""))
    assert not warnings_of(yard("run", "tune.py", "--workers", 2, env={"late": "1"}))
    assert rows(yard) == ["header", *"0123"]
    again = yard("run", "tune.py", "--trials", 5)
    assert rows(yard) == ["header", *"01234"]
    assert ["remove out," in line for line in warnings_of(again)] == [True] * is_told


def test_a_replay_keeps_the_rows_and_a_new_study_starts_afresh(yard):
    script(yard, BODY.format(HEADER, APPEND, "study_name=os.environ['name']"))
    yard("run", "tune.py", "--workers", 2, env={"name": "a"})
    yard("replay", "tune.py", 3, env={"name": "a"})
    assert rows(yard) == ["header", *"01233"]
    assert not warnings_of(yard("run", "tune.py", "--trials", 1, env={"name": "b"}))
    assert rows(yard) == ["header", "0"]


def test_a_set_up_reads_back_what_it_wrote_and_appends_one_header(yard):
    setup = """
for text in "ab":
    Path("scratch").write_text(text)
    assert Path("scratch").read_text() == text
with open("out/rows.csv", "a") as f: f.write("header\\n")
"""
    script(yard, BODY.format(setup, APPEND, ""))
    assert not warnings_of(yard("run", "tune.py", "--workers", 2))
    assert rows(yard) == ["header", *"0123"]


@pytest.mark.parametrize(
    ("setup", "write"),
    [
        ("os.mkdir(f'out/run-{time.time_ns()}')", "pass"),
        ("LOG = f'out/run-{time.time_ns()}.log'", "print(1, file=open(LOG, 'a'))"),
    ],
)
def test_paths_that_differ_between_workers_are_named(yard, setup, write):
    script(yard, BODY.format(setup, write, ""))
    assert the_warning(yard("run", "tune.py", "--workers", 2)).count("out/run-") == 2


def test_a_download_and_a_temporary_folder_are_no_different_paths(yard):
    setup = """
import tempfile
tempfile.mkdtemp(dir=".")
STARTED = time.ctime() + str(os.getpid())
if not os.path.exists("data"):
    Path("data").write_text("rows")
"""
    script(yard, BODY.format(setup, "pass", ""))
    assert not warnings_of(yard("run", "tune.py", "--workers", 2))


def test_a_set_up_that_fails_because_it_ran_before_is_explained(yard):
    script(
        yard,
        """
        os.mkdir("out")
        wait = lambda trial: until(Path("go").exists) or draw(trial)
        optuna.create_study().optimize(wait, n_trials=1)
        """,
    )
    first = yard.start("run", "tune.py", "--workers", 2)
    wait_until(lambda: warnings_of(first))
    yard.write("go", "")
    assert "exist_ok=True" in the_warning(first.finish())
    assert "because it ran before" in yard("run", "tune.py", code=2).err


REMADE = """
import sqlite3
if os.path.exists("out/rows.csv"):
    shutil.copy("out/rows.csv", "backup")
Path("out/rows.csv").write_text("header\\n")
for name in ("data.csv", "rows.db"):
    Path(name).unlink(missing_ok=True)
for chunk in "abc":
    with open("data.csv", "a") as f: f.write(chunk)
with open("log.txt", "a") as f: f.write("header\\n")
with sqlite3.connect("rows.db") as db: db.execute("create table if not exists rows(n)")
os.mkdir("draft"); Path("draft/a").write_text("a")
shutil.rmtree("ready", ignore_errors=True); os.rename("draft", "ready")
"""
INSERT = """with sqlite3.connect("rows.db") as db: db.execute("insert into rows values(1)")
    assert Path("data.csv").read_text() == "abc"
    """


def test_what_a_set_up_makes_in_steps_is_made_once(yard):
    script(yard, BODY.format(REMADE, INSERT + APPEND, ""))
    (yard.dir / "out").mkdir()
    yard.write("out/rows.csv", "old")
    assert not warnings_of(yard("run", "tune.py", "--workers", 2, env={"late": "1"}))
    texts = [(yard.dir / name).read_text() for name in ("backup", "data.csv", "log.txt")]
    assert (texts, len(yard.trials())) == (["old", "abc", "header\n"], 4)
    yard("run", "tune.py", "--trials", 5)
    with closing(sqlite3.connect(yard.dir / "rows.db")) as database:
        assert database.execute("select count(*) from rows").fetchone() == (5,)


def test_a_held_file_that_no_trial_writes_is_written_afresh(yard):
    body = """
        with open("best.json", "w") as out:
            (study := optuna.create_study()).optimize(draw, n_trials=2)
            json.dump(len(study.trials), out)
    """
    script(yard, body)
    yard("run", "tune.py")
    yard("run", "tune.py", "--trials", 3)
    assert (yard.dir / "best.json").read_text() == "3"


@pytest.mark.parametrize(
    ("setup", "write", "named"),
    [
        ("import gzip; log = gzip.open('log.gz', 'wt')", "log.write('a')", "log.gz"),
        ("scores = [None] * 40", "scores[trial.number] = draw(trial)", "`scores`"),
    ],
)
def test_a_held_archive_and_a_list_that_is_filled_in_are_named(yard, setup, write, named):
    script(yard, BODY.format(setup, write, "") + "print(scores if 'scores' in dir() else 0)")
    assert named in the_warning(yard("run", "tune.py", "--workers", 2))
