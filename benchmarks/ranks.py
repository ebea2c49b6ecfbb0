"""What several processes for one trial cost: a step beside a bare DDP loop, and a trial's start.

    python benchmarks/ranks.py [--rounds 20]

Two ranks train a 784-256-10 MLP with Adam and Gloo. `fit` runs under `trialyard run`, and the bare
loop under torchrun. The two take turns, an epoch each, so that both meet the same machine.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch
from torch import nn

import trialyard

STEPS = 200
BATCHES = [(torch.randn(64, 784), torch.randint(10, (64,))) for _ in range(16)] * (2 * STEPS // 16)
IS_FIRST_RANK = os.environ.get("RANK") == "0"


def network():
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    return model, torch.optim.Adam(model.parameters())


class Turns(trialyard.Observer):
    """Times each epoch, and lets the other contender run between two of them."""

    def __init__(self, name, other):
        self.name, self.other, self.seconds = name, other, []

    def on_epoch_start(self, progress=None):
        Path(f"{self.name}.fifo").read_text()
        self.began = time.perf_counter()

    def on_epoch(self, progress=None):
        self.seconds.append((time.perf_counter() - self.began) / STEPS)
        Path(f"{self.name}.json").write_text(json.dumps(self.seconds))
        if self.name == "fit" or len(self.seconds) < int(os.environ["ROUNDS"]):
            Path(f"{self.other}.fifo").write_text("go")


def objective(trial):
    options = {"val": BATCHES[:2], "loss": nn.functional.cross_entropy}
    if not trial.number:
        turns, epochs = [Turns("fit", "bare")], int(os.environ["ROUNDS"])
        return trialyard.fit(
            trial, *network(), train=BATCHES, epochs=epochs, observers=turns, **options
        )
    best = trialyard.fit(trial, *network(), train=BATCHES[:4], epochs=1, **options)
    if IS_FIRST_RANK:
        with Path("ends").open("a") as file:
            print(time.monotonic(), file=file)
    return best


def bare():
    torch.distributed.init_process_group("gloo")
    model, optimizer = network()
    model, turns = nn.parallel.DistributedDataParallel(model), Turns("bare", "fit")
    for _ in range(int(os.environ["ROUNDS"])):
        if IS_FIRST_RANK:
            turns.on_epoch_start()
        for x, y in BATCHES[int(os.environ["RANK"]) :: 2]:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        if IS_FIRST_RANK:
            turns.on_epoch()
    torch.distributed.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    variables = {"ROUNDS": str(parser.parse_args().rounds), "OMP_NUM_THREADS": "1"}
    file = str(Path(__file__).resolve())
    ours = ["trialyard", "run", f"{file}:objective", "--direction=minimize", "--trials=7"]
    ours += ["--pruner=none", "--nproc-per-trial=2", "--gpus=none"]
    peer = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", file]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for contender in ("fit", "bare"):
            os.mkfifo(folder / f"{contender}.fifo")
        quiet = {"cwd": folder, "env": os.environ | variables, "stdout": subprocess.DEVNULL}
        running = [subprocess.Popen([sys.executable, "-m", *w], **quiet) for w in (ours, peer)]
        (folder / "fit.fifo").write_text("go")
        if any(process.wait() for process in running):
            sys.exit("A contender failed.")
        fit, loop = (json.loads((folder / f"{n}.json").read_text())[1:] for n in ("fit", "bare"))
        ends = list(map(float, (folder / "ends").read_text().split()))
    ratio = median(a / b for a, b in zip(fit, loop, strict=True))
    print(
        f"A step: {1e3 * median(fit):.2f} ms, bare {1e3 * median(loop):.2f} ms, ratio {ratio:.3f}"
    )
    print(f"A whole later trial of two steps: {median(b - a for a, b in pairwise(ends)):.2f} s")


if __name__ == "__main__":
    bare() if "RANK" in os.environ else main()
