"""Made-up studies for the displays."""

import math

from trialyard.storage.snapshots import (
    Budget,
    Counts,
    LiveProgress,
    Overview,
    TrialStatus,
    WorkerStatus,
)


def ended(number, state="complete", **changes):
    facts = {
        "outcome": {"complete": "finished", "pruned": "pruned", "failed": "error"}[state],
        "values": (0.9 + number % 9 / 100,) if state == "complete" else (),
        "params": {"lr": 0.003123, "width": 128, "optimizer": "adamw", "dropout": 0.1234},
        "seconds": 60.0,
        "epochs_trained": 30,
        "epochs_planned": 30,
    }
    return TrialStatus(number=number, state=state, **facts | changes)


def busy(id, trial=None, *, host="node-1", device="cpu", job=None, **changes):
    activity = {
        "trial": 21 + id if trial is None else trial,
        "epoch": 3 + id % 20,
        "epochs": 30,
        "step": 12,
        "steps": 100,
        "elapsed_seconds": 10.0,
        "eta_seconds": 90.0,
        "samples_per_second": 12345.0,
        "curve": tuple(0.1 + math.exp(-epoch / 4) for epoch in range(2 + id % 20)),
        "epochs_no_improve": id % 6,
        "patience": 6,
    }
    activity = LiveProgress(**activity | changes)
    return WorkerStatus(id=id, host=host, pid=100 + id, device=device, job=job, activity=activity)


def study(workers=2, **changes):
    workers = tuple(map(busy, range(workers))) if isinstance(workers, int) else tuple(workers)
    running = sum(worker.activity is not None for worker in workers)
    facts = {
        "study": "digits",
        "directions": ("maximize",),
        "metric_names": ("val_acc",),
        "budget": Budget(trials=50),
        "counts": Counts(complete=12, pruned=8, failed=1, running=running),
        "best": (ended(17),),
        "workers": workers,
        "recent": (
            ended(12, "failed", reason="ValueError: bad width", seconds=1.0, epochs_trained=None),
            *(ended(n, "pruned", epochs_trained=3, seconds=6.0) for n in range(13, 17)),
            ended(17),
            ended(18, outcome="plateau", epochs_trained=14, seconds=28.0),
        ),
    }
    return Overview(**facts | changes)
