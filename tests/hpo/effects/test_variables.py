"""Which changes make trials depend on each other, and how the harmless ones are merged."""

import argparse
import itertools

import numpy as np
import pytest
import torch

from trialyard.hpo.effects.variables import TrialVariables


def objectives():
    rows, cache, scores, args = [], {}, {}, argparse.Namespace(lr=0, steps=0)
    config, rng, counter = {"lr": 0}, np.random.default_rng(0), itertools.count()
    model, grid, best = torch.nn.Linear(2, 2), np.zeros(9), 9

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

    def iterates(n):
        return next(counter)

    def trains_on(n):
        model.weight.data += 1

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
        ("iterates", "counter"),
        ("trains_on", "model"),
        ("marks", "grid"),
    ],
)
def test_a_change_is_harmless_or_names_its_variable(name, variable):
    objective = objectives()[name]
    variables = TrialVariables({"objective": objective})
    is_told_by_code = name.startswith(("reads", "counts", "sets_some", "keeps"))
    assert variables.may_be_changed() == is_told_by_code
    objective(1)
    dependence = variables.changes(with_data=True).dependence
    assert f"`{variable}" in dependence if variable else dependence is None


def test_merged_changes_end_as_if_the_trials_had_run_in_order():
    def program():
        made = objectives()
        steps = [made[name] for name in ("appends", "fills_a_table", "sets_first")]
        return made, steps, TrialVariables({"steps": steps})

    made, _, caller = program()
    for number in (2, 0, 1):
        _, steps, worker = program()
        for step in steps:
            step(number)
        caller.merge(number, worker.changes(with_data=True).data)
    caller.sort_merged()
    assert (made["rows"], list(made["scores"]), made["args"].lr) == ([0, 1, 2], [0, 1, 2], 2)


def test_a_setting_reaches_the_caller_though_its_worker_had_that_value_already():
    (made, caller), (own, worker) = (
        (each := objectives(), TrialVariables({"objective": each["sets_first"]})) for _ in "ab"
    )
    made["args"].lr = 7
    own["sets_first"](0)
    caller.merge(0, worker.changes(with_data=True).data)
    assert made["args"].lr == 0
