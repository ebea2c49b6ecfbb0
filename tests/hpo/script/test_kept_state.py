"""Which variables count as state that an objective or a callback keeps."""

import sys
import textwrap
from types import ModuleType

import pytest

from trialyard.hpo.script import user_code
from trialyard.hpo.script.kept_state import KeptState, TrialFacts

# Each has the name that is to be reported, or None. The value comes as an argument.
SCRIPTS = {
    "global": ("best", """
        best = float("inf")
        def objective(n, x, value):
            global best
            if value < best: best = value
        """),
    "none at first": ("best", """
        best = None
        def objective(n, x, value):
            global best
            if best is None or value < best: best = value
        """),
    "patience": ("stop.bad", """
        class Stop:
            bad = 0
            def __call__(self, n, x, value):
                if n == 0: self.bad = 0
                else: self.bad += 1
        stop = Stop(); callbacks = [stop]
        """),
    "class attribute": ("Stop.count", """
        class Stop: count = 0
        def callback(n, x, value): Stop.count = Stop.count + 1
        callbacks = [callback]
        """),
    "instance": ("objective.calls", """
        class Objective:
            __slots__ = ("calls",)
            def __call__(self, n, x, value): self.calls += 1
        objective = Objective(); objective.calls = 0
        """),
    "closure": ("count", """
        def make():
            count = 0
            def objective(n, x, value):
                nonlocal count
                count += 1
            return objective
        objective = make()
        """),
    "list": ("rows", "rows = []\ndef objective(n, x, value): rows.append({'loss': value})"),
    "partial": ("rows", """
        import functools
        objective = functools.partial(lambda rows, n, x, value: rows.append(n), [])
        """),
    "by number": ("models", "models = {}\ndef objective(n, x, value): models[n] = object()"),
    "entry": ("state['best']", """
        state = {"best": 9.0}
        def objective(n, x, value): state["best"] = min(state["best"], value)
        """),
    "model for later": ("best_model", """
        model = best_model = None
        def objective(n, x, value):
            global model
            model = object()
        def keep(n, x, value):
            global best_model
            if n == 0: best_model = model
        callbacks = [keep]
        OPTIMIZE = 1
        str(best_model)
        """),
    "cache by key": (None, """
        CACHE = {}
        def load(key):
            if key not in CACHE: CACHE[key] = [0.25] * key
            return CACHE[key]
        def objective(n, x, value): load(16 << n % 3)
        OPTIMIZE = 1
        load(16), len(CACHE)
        """),
    "cache by index": (None, """
        FOLDS = {}
        def objective(n, x, value): return FOLDS.setdefault(n % 3, [1, 2])
        """),
    "lazy data": (None, """
        DATA, SIZE, LOADED, ROWS = None, None, False, []
        class Set:
            def __init__(self): self.rows = None
        held = Set()
        def objective(n, x, value):
            global DATA, SIZE, LOADED
            if not LOADED:
                DATA, SIZE, LOADED = [1, 2], 2, True
                ROWS.extend(range(50))
            if held.rows is None: held.rows = (1, 2)
        OPTIMIZE = 1
        DATA, SIZE, ROWS, held.rows
        """),
    "settings": (None, """
        import argparse
        args, config = argparse.Namespace(lr=0.1, name="", width=1), {"lr": 0.1, "width": 1}
        def train(): return args.lr, args.name, args.width, config["width"]
        def objective(n, x, value):
            args.lr, args.name = x, f"trial-{n}"
            args.width = config["width"] = 2**n
            config.update({"lr": x})
            train()
        OPTIMIZE = 1
        train(), {"width": 1}["width"], args.lr
        """),
    "reset by each trial": (None, """
        losses, step = [], 0
        class Tuner:
            def objective(self, n, x, value):
                global step
                self.model, self.best, step = object(), 9.0, 0
                losses.clear()
                for _ in range(n + 1):
                    step += 1
                    losses.append(value)
                    self.best = min(self.best, value)
        objective = Tuner().objective
        """),
}  # fmt: skip


@pytest.mark.parametrize("case", SCRIPTS)
def test_state_is_told_from_caches_and_settings(tmp_path, monkeypatch, case):
    expected, source = SCRIPTS[case]
    source = "callbacks, objective = [], lambda *_: 0\n" + textwrap.dedent(source)
    (file := tmp_path / "tune.py").write_text(source)
    main = ModuleType("__main__")
    main.__file__ = str(file)
    exec(compile(source, str(file), "exec"), vars(main))
    monkeypatch.setitem(sys.modules, "__main__", main)
    monkeypatch.setattr(user_code, "_users_modules", lambda count: {str(file): main})
    stack = [(str(file), n) for n, line in enumerate(source.split("\n"), 1) if "OPTIMIZE" in line]
    state, found = KeptState(main.objective, main.callbacks, stack), set()
    for number, value in enumerate([0.75, 0.5, 0.625, 0.125]):
        facts = TrialFacts(number=number, params={"x": value / 7}, values=[value])
        state.remember()
        for by_callback, functions in ((False, [main.objective]), (True, main.callbacks)):
            for function in functions:
                function(number, value / 7, value)
            found.update(state.changed(facts, by_callback=by_callback))
    assert found == {expected} - {None}
