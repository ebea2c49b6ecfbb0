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
    "entry for later": ("best['loss']", """
        best = {"loss": None}
        def objective(n, x, value):
            if n != 2: best["loss"] = value
        OPTIMIZE = 1
        str(best)
        """),
    "on the study": ("study.model", """
        import optuna
        study = optuna.create_study()
        def keep(n, x, value): study.model = object()
        callbacks = [keep]
        OPTIMIZE = 1
        hasattr(study, "model") and study.model
        """),
    "model that trains on": ("net", """
        import torch
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = torch.nn.Sequential(torch.nn.Linear(1, 1))
        net = Net()
        def objective(n, x, value):
            net.layers(torch.ones(1)).backward()
            torch.optim.SGD(net.parameters(), lr=x).step()
        """),
    "weights for later": ("best", """
        import torch
        best = torch.nn.Linear(1, 1)
        def objective(n, x, value):
            if n != 2: best.load_state_dict(torch.nn.Linear(1, 1).state_dict())
        OPTIMIZE = 1
        best.eval()
        """),
    "tensor": ("scores", """
        import torch
        scores = torch.zeros(4)
        def objective(n, x, value): scores[n] = value
        OPTIMIZE = 1
        scores.min()
        """),
    "large array": ("predictions", """
        import numpy
        predictions = numpy.zeros((4, 50_000))
        def objective(n, x, value): predictions[n] = value
        OPTIMIZE = 1
        predictions.mean()
        """),
    "queue": ("rows", """
        import queue
        rows = queue.Queue()
        def objective(n, x, value): rows.put(value)
        """),
    "text in memory": ("text", """
        import io
        text = io.StringIO()
        def objective(n, x, value): print(value, file=text)
        OPTIMIZE = 1
        text.getvalue()
        """),
    "list that is used up": ("seeds", "seeds = [*range(20)]\ndef objective(*_): seeds.pop()"),
    "iterator": ("folds", """
        import itertools
        folds = itertools.cycle(range(5))
        def objective(n, x, value): next(folds)
        """),
    "model that starts anew": (None, """
        import copy, torch
        net = torch.nn.Linear(1, 1)
        first = copy.deepcopy(net.state_dict())
        def train(model, x):
            model.load_state_dict(first)
            model(torch.ones(1)).backward()
            torch.optim.SGD(model.parameters(), lr=x).step()
        def objective(n, x, value): train(net, x)
        OPTIMIZE = 1
        train(net, 0.1), net.eval()
        """),
    "model that is trained again": (None, """
        import torch
        net = torch.nn.Linear(1, 1)
        def objective(n, x, value): net.load_state_dict(torch.nn.Linear(1, 1).state_dict())
        OPTIMIZE = 1
        objective(0, 0.1, 0.5), net.eval()
        """),
    "frozen model and data": (None, """
        import copy, torch
        teacher, data = torch.nn.Linear(1, 1), torch.ones(1)
        with torch.inference_mode(): features = teacher(data)
        def objective(n, x, value):
            student = copy.deepcopy(teacher.to("cpu").eval())
            (student(data) - teacher(data)).backward()
            torch.optim.SGD(student.parameters(), lr=x).step()
        OPTIMIZE = 1
        teacher(data), features
        """),
    "new head on a frozen model": (None, """
        import torch
        net = torch.nn.Sequential(torch.nn.Linear(1, 1).requires_grad_(False), torch.nn.Identity())
        def objective(n, x, value):
            net[1] = torch.nn.Linear(1, 1)
            net(torch.ones(1)).backward()
            for _ in range(n + 1): torch.optim.SGD(net[1].parameters(), lr=x).step()
        """),
    "model that is set to zero": (None, """
        import torch
        net = torch.nn.Linear(1, 1, bias=False)
        def objective(n, x, value): torch.nn.init.zeros_(net.weight)
        """),
    "model that goes back to its best epoch": (None, """
        import torch
        net = torch.nn.Linear(1, 1)
        def objective(n, x, value):
            net.apply(torch.nn.Linear.reset_parameters)
            if best := net.state_dict(): net.load_state_dict(best)
        OPTIMIZE = 1
        objective(0, 0.1, 0.5), net.eval()
        """),
    "array that is filled anew": (None, """
        import numpy
        scratch = numpy.zeros(5000)
        def objective(n, x, value): scratch[:] = x
        OPTIMIZE = 1
        scratch[:] = 1
        scratch.sum()
        """),
    "array that is added to": ("total", """
        import numpy
        total = numpy.zeros(5000)
        def objective(n, x, value): total[:] += x
        OPTIMIZE = 1
        total[:] /= 4
        """),
    "arrays whose memory is gone": (None, """
        import mmap, numpy
        memory = mmap.mmap(-1, 1 << 20)
        view = numpy.ndarray(1 << 17, buffer=memory)
        half = view[::2]
        memory.close()
        closed = numpy.memmap(__file__ + ".1", mode="w+", shape=1 << 20)
        closed._mmap.close()
        emptied = numpy.memmap(__file__ + ".2", mode="w+", shape=1 << 20)
        open(__file__ + ".2", "w").close()
        """),
    "swallowed output": (None, """
        import io
        sink, closed = io.StringIO(), io.StringIO()
        closed.close()
        def objective(n, x, value): print(value, file=sink)
        """),
    "iterator of each trial": (None, """
        batches = iter([1, 2])
        next(batches)
        def objective(n, x, value):
            batches = iter([1, 2])
            next(batches)
        """),
    "entry of each trial": (None, """
        record = {"loss": None, "data": "digits"}
        def objective(n, x, value): record["loss"] = value
        OPTIMIZE = 1
        record["data"]
        """),
    "cache that makes room": (None, """
        CACHE = {}
        def objective(n, x, value):
            if len(CACHE) > 1: CACHE.clear()
            return CACHE.setdefault(str(x), [1])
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
    state, found = KeptState([main.objective], main.callbacks, stack), set()
    for number, value in enumerate([0.75, 0.5, 0.625, 0.125]):
        facts = TrialFacts(number=number, params={"x": value / 7}, values=[value])
        state.remember()
        for by_callback, functions in ((False, [main.objective]), (True, main.callbacks)):
            for function in functions:
                function(number, value / 7, value)
            found.update(state.changed(facts, by_callback=by_callback))
    assert found == {expected} - {None}
