"""A seeded property test of loops built from many habits. It needs no torch.

Run as a script, it tests whichever interpreter runs it, since their frames differ.
"""

import importlib
import pickle
import random
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

# Each habit: the lines before the loop, those within it, and what the function returns.
HABITS = [
    ("step = 0", "for _ in range(3): step += 1", "step"),
    ("best = 9e9", "best = min(best, abs(epoch - 2.5))", "best"),
    ("", "last = epoch * 2", "last"),
    ("", "if epoch == 1: first = 'set'\nseen = first", "seen"),
    ("a, b = 0, 1", "a, b = b, a + b", "a"),
    ("count = 0\ndef bump():\n    nonlocal count\n    count += 1", "bump()", "count"),
    ("scale = 1\nrate = lambda: scale / 2", "scale *= 3", "rate()"),
    ("sums = []", "sums = [s + epoch for s in sums] + [epoch]", "sums"),
    ("bad = 0", "try: 1 / (epoch % 2)\nexcept ZeroDivisionError: bad += 1", "bad"),
    ("inside = 0", "with open(__file__) as file: inside += 1", "inside"),
    ("", "batch = (n for n in range(epoch))\ntotal = sum(batch)", "total"),
    ("spare = 0", "old = spare\ndel spare\nspare = old + epoch", "spare"),
    ("n = 0", "while n < 2 * epoch: n += 1", "n"),
    ("", "", "epoch"),
]


class Stop(Exception):
    pass


def load_frames():
    package = sys.modules["bare_trials"] = ModuleType("bare_trials")
    package.__path__ = [str(Path(__file__).parents[3] / "trials")]
    return importlib.import_module("bare_trials.checkpoint.frames")


def wrapped(items):
    yield from items


def epochs(frames, store, stop):
    *_, frame = frames.loop_frames(sys._getframe(1))
    live = frames.live_names(frame.f_code, frame.f_lasti)
    done, saved = pickle.loads(store["saved"]) if store else (0, {})
    frames.write(frame, saved)
    for epoch in range(done + 1, 6):
        yield epoch
        now = {k: v for k, v in frames.read(frame).items() if k in live and not callable(v)}
        store["saved"] = pickle.dumps((epoch, now))  # It fails for a leftover file or generator.
        if epoch == stop:
            raise Stop


def test_loops_of_many_habits_resume_with_their_variables():
    frames, draw = load_frames(), random.Random(0)
    for _ in range(200):
        before, within, results = zip(*draw.sample(HABITS, draw.randint(1, 8)), strict=True)
        source = draw.choice(["run()", "wrapped(run())"])
        lines = [line for habit in before for line in habit.splitlines()]
        lines += [f"for epoch in {source}:", "    pass"]
        lines += [f"    {line}" for habit in within for line in habit.splitlines()]
        text = "\n    ".join(["def loop(run):", *lines, f"return {', '.join(results)}"])
        exec(text, namespace := {"wrapped": wrapped, "__file__": __file__})
        loop, store, stop = namespace["loop"], {}, draw.randint(1, 5)
        expected = loop(lambda: epochs(frames, {}, None))
        try:
            loop(lambda store=store, stop=stop: epochs(frames, store, stop))
        except Stop:
            assert loop(lambda store=store: epochs(frames, store, None)) == expected, text
        else:
            raise AssertionError("The loop was not stopped.")


def test_only_a_for_statement_and_next_hold_nothing_beside_their_variables():
    frames, answers = load_frames(), []

    def run():
        *_, frame = frames.loop_frames(sys._getframe(1))
        answers.append(bool(frames.hidden_state(frame.f_code, frame.f_lasti)))
        yield 1

    holds_more = {
        "for e in run(): made = [n for n in range(e)]": False,
        "for e in wrapped(run()): pass": False,
        "for e in (each for each in run()): pass": False,
        "next(run())": False,
        "[e for e in run()]": True,
        "{e: [] for e in run()}": True,
        "min(e for e in run())": True,
        "next(iter([0]), sum(map(abs, run())))": True,
    }
    for line, expected in holds_more.items():
        exec(f"def loop():\n    {line}", namespace := {"run": run, "wrapped": wrapped})
        for _ in range(100):  # The interpreter changes code that runs often.
            namespace["loop"]()
            assert answers.pop() == expected, line


def test_on_the_other_versions_of_python():
    import pytest

    for version in ("3.12", "3.13"):
        found = [*Path.home().glob(f".pyenv/versions/{version}.*/bin/python")]
        found = found or list(filter(None, [shutil.which(f"python{version}")]))
        if not found:
            pytest.skip(f"Python {version} is not installed")
        assert subprocess.run([found[0], "-I", __file__]).returncode == 0


if __name__ == "__main__":
    test_loops_of_many_habits_resume_with_their_variables()
    test_only_a_for_statement_and_next_hold_nothing_beside_their_variables()
