"""Each script in habits/ prints what it prints under `python`, or gets a warning that says why not.

They have the shapes of public Optuna scripts, and search a small space in full.
"""

from contextlib import closing
from pathlib import Path

import pytest
from tuning import warnings_of
from yard import Yard

HABITS = Path(__file__).with_name("habits")
WARNED_OF = {
    "best_booster": "`best_model`",
    "patience_callback": "`Patience.",
    "predictions_in_attributes": "set_user_attr('oof')",
    "results_list": "`Search.rows`",
    "study_for_each_target": "later call of optimize",
}


@pytest.mark.parametrize("name", sorted(path.stem for path in HABITS.glob("*.py")))
def test_it_gives_the_same_result_or_a_warning(yard, name):
    ours = yard("run", HABITS / f"{name}.py", "--workers", 2)
    found = warnings_of(ours)
    if name in WARNED_OF:
        assert found and all(WARNED_OF[name] in line for line in found), ours.err
        return
    with closing(Yard(yard.dir.parent / "stock")) as stock:
        assert (ours.out, found) == (stock.python(HABITS / f"{name}.py").out, [])
