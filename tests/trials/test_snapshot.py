"""A snapshot sees each kind of change, and puts it into the same objects of a fresh set-up."""

import argparse
import io
import random
from collections import defaultdict, deque

import numpy as np
import pytest
import torch

from trialyard.trials.introspection import is_users
from trialyard.trials.snapshot import Snapshot, Unsavable


def set_up():
    torch.manual_seed(0)
    rows = [1]
    return {
        "rows": rows,
        "alias": {"rows": rows},
        "args": argparse.Namespace(lr=0.1, old=1),
        "counts": defaultdict(int),
        "recent": deque([1], maxlen=2),
        "seen": set(),
        "scores": np.zeros(100_000),
        "model": torch.nn.Linear(2, 2),
        "rngs": [np.random.default_rng(0), random.Random(0), torch.Generator().manual_seed(0)],
        "text": io.StringIO(),
        "queue": iter([1, 2, 3]),
        "many": list(range(10_000)),
        "data": np.ones(1_000_000),
    }


def draws(variables):
    numpy, python, own = variables["rngs"]
    return numpy.random(), python.random(), torch.rand(1, generator=own).item()


def test_every_change_comes_back_in_place_and_unchanged_data_is_not_saved():
    first = set_up()
    snapshot = Snapshot(first)
    assert snapshot.changes() == []
    first["rows"].append(first["data"])
    first["args"].lr = 0.2
    del first["args"].old
    first["counts"]["a"] += 1
    first["recent"].extend([2, 3])
    first["seen"].add(3)
    first["scores"][77] = 1
    first["model"].weight.data += 1
    first["text"].write("line")
    first["many"].append(-1)
    next(first["queue"]), draws(first)
    saved = snapshot.save(snapshot.changes())
    assert len(saved) < first["scores"].nbytes + 100_000

    second = set_up()
    weight = second["model"].weight
    Snapshot(second).restore(saved)
    assert second["alias"]["rows"] is second["rows"] and second["rows"][1] is second["data"]
    assert second["model"].weight is weight and torch.equal(weight, first["model"].weight)
    for name in ("args", "counts", "recent", "seen", "many"):
        assert second[name] == first[name]
    assert (second["scores"][77], second["text"].getvalue(), next(second["queue"])) == (
        1,
        "line",
        2,
    )
    assert draws(second) == draws(first)


def test_a_closures_variable_is_named_when_it_cannot_be_saved():
    numbers = (n for n in range(3))
    snapshot = Snapshot({"objective": lambda: next(numbers)})
    next(numbers)
    with pytest.raises(Unsavable, match=r"^numbers$"):
        snapshot.save(snapshot.changes())


@pytest.mark.parametrize("change", [lambda rows: rows[:, ::-1].copy(), np.negative])
def test_a_large_array_has_changed_even_if_its_sums_have_not(change):
    snapshot = Snapshot({"rows": (rows := np.arange(1.0, 2**18 + 1).reshape(-1, 8))})
    rows[:] = change(rows)
    assert [each.label for each in snapshot.changes()] == ["rows"]


def test_what_pip_has_put_in_any_folder_is_a_library(tmp_path, monkeypatch):
    (tmp_path / "big-1.0.dist-info").mkdir()
    (tmp_path / "big-1.0.dist-info/RECORD").write_text("big/core.py,sha256=0,1\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert not is_users({"__file__": str(tmp_path / "big/core.py")})
    assert is_users({"__file__": str(tmp_path / "own.py")})
