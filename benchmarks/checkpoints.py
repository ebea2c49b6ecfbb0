"""What saving and resuming cost with a large state.

    python benchmarks/checkpoints.py [--megabytes 1024] [--rounds 5]

The state is a model and Adam's two moments, a third each. It prints a Markdown table.
"""

from __future__ import annotations

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

import trialyard
from trialyard.trials.checkpoint.variables import Variables

WIDTH = 1024
QUIET: dict[str, Any] = {"progress": False, "tensorboard": False, "csv": False}
DATA = [(torch.ones(1, WIDTH), torch.ones(1, WIDTH))]
SECONDS: list[float] = []  # A global, so that it is not among what the measured loop carries.


def network(megabytes: float) -> torch.nn.Sequential:
    layers = max(round(megabytes * 2**20 / (4 * WIDTH**2)), 1)
    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(layers)))


class SaveTimer(trialyard.Observer):
    """Between an epoch's end and the next one's start, a standalone run does nothing but save."""

    def __init__(self, peer: Any = None) -> None:
        self.ours: list[float] = []
        self.peers: list[float] = []
        self._peer, self._ended = peer, 0.0

    def on_epoch(self, progress: trialyard.Progress) -> None:
        if self._peer:
            began = time.perf_counter()
            self._peer()
            self.peers.append(time.perf_counter() - began)
        self._ended = time.perf_counter()

    def on_epoch_start(self, progress: trialyard.Progress) -> None:
        if self._ended:
            self.ours.append(time.perf_counter() - self._ended)


def train(model: torch.nn.Module, optimizer: Any, folder: Path, **options: Any) -> None:
    loss = torch.nn.functional.mse_loss
    trialyard.fit(
        None, model, optimizer, train=DATA, val=DATA, loss=loss, dir=folder, **QUIET, **options
    )


def peak_megabytes(megabytes: int, folder: Path, epochs: int) -> float:
    words = [sys.executable, __file__, f"--megabytes={megabytes}", "--child", folder, str(epochs)]
    return float(subprocess.run(words, check=True, capture_output=True).stdout)


def save_ratio(megabytes: int, folder: Path, rounds: int) -> tuple[float, float]:
    model = network(megabytes / 3)
    optimizer = torch.optim.Adam(model.parameters())

    def stock() -> None:
        with (folder / "stock.pt").open("wb") as file:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())

    timer = SaveTimer(stock)
    train(model, optimizer, folder, epochs=rounds + 3, observers=[timer])
    # From the third on, each save also removes an old one, as the peer's overwrites one.
    return median(timer.ours[2:]), median(timer.peers[2:-1])


def frozen_cost(megabytes: int, folder: Path, rounds: int, checkpoint: Any) -> tuple[float, float]:
    """Seconds and megabytes of one save, with 1% of the parameters trainable."""
    body = network(megabytes).requires_grad_(False)
    hidden = round(sum(p.numel() for p in body.parameters()) / 99 / (2 * WIDTH))
    head = (torch.nn.Linear(*pair) for pair in pairwise((WIDTH, hidden, WIDTH)))
    model, timer = torch.nn.Sequential(body, *head), SaveTimer()
    optimizer = torch.optim.Adam(p for p in model.parameters() if p.requires_grad)
    train(model, optimizer, folder, epochs=rounds + 1, observers=[timer], checkpoint=checkpoint)
    return median(timer.ours), next(folder.glob("*/best.pt")).stat().st_size / 2**20


def variables_cost(folder: Path, data_megabytes: int) -> tuple[float, float]:
    """CPU seconds that a small model's checkpoint spends on its loop's variables, and its bytes."""
    rows = torch.ones(max(data_megabytes * 256, 8), 1024)
    model = torch.nn.Sequential(torch.nn.Linear(1024, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    saved, history, step = {"model": model, "optimizer": optimizer}, [], 0
    stock = Variables.state_dict

    def timed(variables: Variables) -> dict[str, Any]:
        began = time.process_time()
        state = stock(variables)
        SECONDS.append(time.process_time() - began)
        return state

    options = {"direction": "minimize", "dir": folder, **QUIET}
    with (
        patch.object(Variables, "state_dict", timed),
        trialyard.observe(None, epochs=100, checkpoint=saved, **options) as run,
    ):
        for _ in run.epochs():
            optimizer.zero_grad()
            (loss := model(rows[:8]).square().mean()).backward()
            optimizer.step()
            history.append(loss.item())
            run.report(loss + (step := step + 1))
    seconds = [first + second for first, second in zip(SECONDS[::2], SECONDS[1::2], strict=True)]
    SECONDS.clear()
    return median(seconds), next(folder.glob("*/resume-100.pt")).stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    size, rounds = given.megabytes, given.rounds
    if given.child:
        model = network(size / 3)
        optimizer = torch.optim.Adam(model.parameters())
        train(model, optimizer, Path(given.child[0]), epochs=int(given.child[1]))
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
        return

    def row(name: str, ours: float, peer: float, unit: str) -> None:
        print(f"| {name} | {ours:.4g} {unit} | {peer:.4g} {unit} | {ours / peer:.3f} |", flush=True)

    for megabytes in (0, size):
        with tempfile.TemporaryDirectory() as folder:
            seconds, length = variables_cost(Path(folder), megabytes)
        print(
            f"With {megabytes} MiB of data, the variables take {1000 * seconds:.2f} ms of each "
            f"checkpoint, whose manifest has {length / 1024:.0f} KiB.\n"
        )
    print("| | Ours | Peer | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        undisturbed = peak_megabytes(size, Path(folder), 2)
        row(
            "Peak memory of a resumed run",
            peak_megabytes(size, Path(folder), 3),
            undisturbed,
            "MiB",
        )
    with tempfile.TemporaryDirectory() as folder:
        row("A save", *save_ratio(size, Path(folder), rounds), "s")
    costs = []
    for checkpoint in ("trainable", True):
        with tempfile.TemporaryDirectory() as folder:
            costs.append(frozen_cost(size, Path(folder), rounds, checkpoint))
    row('A save with "trainable"', costs[0][0], costs[1][0], "s")
    row("Its file", costs[0][1], costs[1][1], "MiB")


if __name__ == "__main__":
    main()
