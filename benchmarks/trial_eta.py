"""How far a trial's ETA is from the time that was really left.

    python benchmarks/trial_eta.py [--runs 3] [--epochs 12]

The real loop runs steady work, made of sleeps, with a slow start, noisy steps and validation as
long as training. Each step's ETA from the second epoch on is compared with the clock. Beside it
stands a simpler estimate from the same steps: the mean of step time and of epoch time per step.
"""

import argparse
import contextlib
import random
import statistics
import tempfile
import time

import trialyard
from trialyard.observers import Speed

STEPS, STEP_SECONDS = 40, 0.005
CASES = {
    "steady": {},
    "a slow first epoch": {"slow_steps": STEPS},
    "a loader with no length": {"has_length": False},
    "validation every 3 epochs": {"eval_every": 3},
}


class Estimates(trialyard.Observer):
    def __init__(self, speed):
        self.speed = speed
        self.seen = []

    def on_step(self, progress):
        if progress.epoch >= 2:
            speed = self.speed.value()
            per_step = [speed["step_time"]]
            per_step += [speed["epoch_time"] / STEPS] if "epoch_time" in speed else []
            simple = statistics.mean(per_step) * (progress.epochs * STEPS - progress.global_step)
            self.seen.append((time.monotonic(), progress.eta_seconds, simple))


def errors(seed, epochs, slow_steps=5, has_length=True, eval_every=1):
    noise = random.Random(seed)
    speed = Speed()
    estimates = Estimates(speed)
    options = {"direction": "minimize", "observers": [speed, estimates], "progress": False}
    with trialyard.observe(None, epochs=epochs, **options) as run:
        for epoch in run.epochs():
            for step in run.steps(range(STEPS) if has_length else iter(range(STEPS))):
                slowness = 6 if epoch == 1 and step < slow_steps else 1
                time.sleep(STEP_SECONDS * slowness * noise.lognormvariate(0, 0.4))
            if epoch % eval_every == 0 or epoch == epochs:
                time.sleep(STEP_SECONDS * STEPS * noise.uniform(1.0, 1.2))
                run.report(1 / epoch)
    end = time.monotonic()
    # An ETA that is unknown counts as wholly wrong.
    return [
        tuple(abs((guess or 0) - (end - at)) / (end - at) for guess in guesses)
        for at, *guesses in estimates.seen
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=12)
    options = parser.parse_args()
    print(f"{'':26} {'median':>7} {'90th %':>7} {'simpler, median':>16}")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, case in CASES.items():
            runs = [errors(seed, options.epochs, **case) for seed in range(options.runs)]
            ours, simpler = zip(*(pair for run in runs for pair in run), strict=True)
            median, worst = statistics.median(ours), statistics.quantiles(ours, n=10)[-1]
            print(f"{name:26} {median:7.1%} {worst:7.1%} {statistics.median(simpler):16.1%}")


if __name__ == "__main__":
    main()
