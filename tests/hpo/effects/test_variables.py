"""Which changes make trials depend on each other, and how the harmless ones are merged."""

import argparse
import collections
import itertools
import multiprocessing
import queue

import numpy as np
import pytest
import torch

from trialyard.hpo.effects import usage
from trialyard.hpo.effects.saved_variables import SavedVariables
from trialyard.hpo.effects.variables import TrialVariables


def objectives():
    rows, cache, scores, args = [], {}, {}, argparse.Namespace(lr=0, steps=0)
    config, rng, counter = {"lr": 0}, np.random.default_rng(0), itertools.count()
    model, grid, best = torch.nn.Linear(2, 2), np.zeros(9), 9
    history, joined = {"loss": []}, torch.utils.data.ChainDataset([])
    latest = collections.deque(maxlen=3)

    def appends(n):
        rows.append(n)

    def fills_a_table(n):
        scores[n] = n

    def caches(n):
        if "data" not in cache:
            cache["data"] = np.ones(3)
        return cache["data"]

    def sets_first(n):
        lr = n
        args.lr = lr
        config["lr"] = n
        return args.lr * config["lr"]

    def draws(n):
        return rng.random()

    def reads_its_list(n):
        rows.append(len(rows))

    def reads_the_last_score(n):
        scores[n] = scores.get(n - 1, 0) + 1

    def counts(n):
        args.steps += 1

    def sets_sometimes(n):
        if n:
            args.lr = n
        return args.lr

    def keeps_the_best(n):
        nonlocal best
        best = min(best, n)

    def keeps_the_best_in_a_dict(n):
        lr = n
        if lr > config["lr"]:
            config["lr"] = lr

    def reads_all_first(n):
        before = dict(config)
        config["lr"] = n
        return before

    def reads_what_it_has_seen(n):
        if n not in cache:
            cache[n] = True

    def counts_by_key(n):
        scores[n] = scores.get(n, 0) + 1

    def counts_if_seen(n):
        scores[n] = (n in scores and scores[n]) + 1

    def groups(n):
        scores.setdefault(n, []).append(1)

    def reads_all_lists(n):
        history["loss"].append(n)
        return sum(map(len, history.values()))

    def appends_for_a_library(n):
        joined.datasets.append(n)

    def iterates(n):
        return next(counter)

    def trains_on(n):
        model.weight.data += 1

    def keeps_the_latest(n):
        latest.append(n)

    def marks(n):
        grid[n] = 1

    return locals()


@pytest.mark.parametrize(
    ("name", "variable"),
    [
        *((name, None) for name in ("appends", "fills_a_table", "caches", "sets_first", "draws")),
        ("reads_its_list", "rows"),
        ("reads_the_last_score", "scores"),
        ("counts", "args"),
        ("sets_sometimes", "args"),
        ("keeps_the_best", "best"),
        ("keeps_the_best_in_a_dict", "config"),
        ("reads_all_first", "config"),
        ("reads_what_it_has_seen", "cache"),
        *((name, "scores") for name in ("counts_by_key", "counts_if_seen", "groups")),
        ("reads_all_lists", "history"),
        ("appends_for_a_library", "joined"),
        ("iterates", "counter"),
        ("trains_on", "model"),
        ("marks", "grid"),
        ("keeps_the_latest", "latest"),
    ],
)
def test_a_change_is_harmless_or_names_its_variable(name, variable):
    objective = objectives()[name]
    variables = TrialVariables({"objective": objective})
    is_told_by_code = name.startswith(("reads", "counts", "sets_some", "keeps"))
    is_told_by_code &= name not in ("reads_all_lists", "keeps_the_latest")
    assert variables.may_be_changed() == is_told_by_code
    objective(1)
    dependence = variables.changes(with_data=True).dependence
    assert f"`{variable}" in dependence if variable else dependence is None


def test_a_cell_that_runs_again_restores_a_list_that_was_reset_but_no_edited_one(tmp_path):
    def cell(seen, number):
        saved = SavedVariables(tmp_path / "saved", {"seen": seen})
        saved.restore("study", set(range(number)))
        seen.append(number)
        saved.save(number)
        saved.end_call()
        return seen

    assert cell(cell([], 0), 1) == [0, 1]
    assert cell([], 2) == [0, 1, 2]
    assert cell(["mine"], 3) == ["mine", 3]


def test_merged_changes_end_as_if_the_trials_had_run_in_order_across_a_resume(tmp_path):
    def program():
        made = objectives()
        steps = [made[name] for name in ("appends", "fills_a_table", "sets_first")]
        return made, steps, TrialVariables({"steps": steps})

    finished = set()
    for numbers in ([1], [3, 0, 2]):
        (made, own, caller), called_back = program(), []
        saved = SavedVariables(tmp_path / "saved", {"steps": own, "callback": called_back})
        saved.restore("study", finished)
        for number in numbers:
            _, steps, worker = program()
            for step in steps:
                step(number)
            caller.merge(number, worker.changes(with_data=True).data)
            called_back.append(number)
            saved.save(number)
            finished.add(number)
    caller.end_merging()
    saved.sort(caller.is_only_filled)
    assert made["rows"] == list(made["scores"]) == [0, 1, 2, 3] != called_back
    assert made["args"].lr == 3


def test_a_queue_and_the_studys_attributes_keep_trials_apart_from_the_start():
    gpus, count = queue.Queue(), multiprocessing.Value("i")

    def takes_a_gpu(trial):
        return gpus.get()

    def keeps_the_best(trial):
        trial.study.set_user_attr("best", min(trial.study.user_attrs["best"], 0))

    names = {takes_a_gpu: "gpus", keeps_the_best: "study.user_attrs", lambda _: count: "count"}
    for objective, name in names.items():
        variables = TrialVariables({"objective": objective})
        assert (f"`{name}`" in variables.connection(), variables.may_be_changed()) == (True, False)


def test_paths_are_found_in_classes_and_dicts():
    class Config:
        weights = "model.safetensors"

    options = {"scores": "out/scores.txt"}
    strings = TrialVariables({"objective": lambda trial: (Config, options)}).strings()
    assert strings >= {"model.safetensors", "out/scores.txt", "out"}


def test_a_setting_reaches_the_caller_though_its_worker_had_that_value_already():
    (made, caller), (own, worker) = (
        (each := objectives(), TrialVariables({"objective": each["sets_first"]})) for _ in "ab"
    )
    made["args"].lr = 7
    own["sets_first"](0)
    caller.merge(0, worker.changes(with_data=True).data)
    assert made["args"].lr == 0


def test_no_change_is_harmless_in_more_code_than_is_read(monkeypatch):
    monkeypatch.setattr(usage, "MAX_FUNCTIONS", 1)
    rows = []

    def count():
        return len(rows)

    def objective():
        rows.append(count())

    variables = TrialVariables({"objective": objective})
    objective()
    assert "`rows`" in variables.changes().dependence
