"""What the live view costs: the share of one core spent on drawing it.

    python benchmarks/live_view.py

It is updated four times a second on a real pseudo-terminal, as the supervisor does, but by a clock
that is turned by hand. The study is made up, and reading it from a database is not counted.
"""

import os
import pty
import termios
import threading
import time

from trialyard.hpo.display.live import open_display
from trialyard.storage.snapshots import (
    Budget,
    Counts,
    LiveProgress,
    Overview,
    TrialStatus,
    WorkerStatus,
)

UPDATES_A_SECOND = 4
SECONDS = 60


def overview(workers: int, step: int) -> Overview:
    recent = tuple(
        TrialStatus(
            number=number,
            state="complete",
            outcome="plateau",
            values=(0.5,),
            params={"lr": 0.01, "width": 64},
            seconds=40.0,
            epochs_trained=1 + number % 30,
            epochs_planned=30,
        )
        for number in range(50)
    )
    activities = (
        LiveProgress(
            trial=50 + worker,
            epoch=1 + worker % 30,
            epochs=30,
            step=step,
            steps=1000,
            eta_seconds=500.0 - step,
            samples_per_second=1234.0,
            curve=tuple(1 / epoch for epoch in range(1, 33)),
            epochs_no_improve=1,
            patience=5,
        )
        for worker in range(workers)
    )
    return Overview(
        study="made-up",
        directions=("minimize",),
        budget=Budget(trials=10_000),
        counts=Counts(complete=50, running=workers),
        best=recent[:1],
        recent=recent,
        workers=tuple(
            WorkerStatus(id=id, host="node", activity=each) for id, each in enumerate(activities)
        ),
    )


def percent_of_a_core(workers: int, size: tuple[int, int], *, moving: bool) -> float:
    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, size[::-1])
    threading.Thread(target=drain, args=(reader,), daemon=True).start()
    ticks = range(SECONDS * UPDATES_A_SECOND)
    overviews = [overview(workers, tick * moving) for tick in ticks]
    now = 0.0
    with os.fdopen(writer, "w") as stream, open_display(stream, clock=lambda: now) as display:
        began = time.thread_time()
        for each in overviews:
            now += 1 / UPDATES_A_SECOND
            display.update(each)
        return 100 * (time.thread_time() - began) / SECONDS


def drain(reader: int) -> None:
    try:
        while os.read(reader, 65536):
            pass
    except OSError:
        os.close(reader)


def main() -> None:
    os.environ["TERM"] = "xterm"
    print("workers  terminal  every row changing  nothing changing")
    for workers, size in ((2, (80, 24)), (64, (80, 24)), (64, (200, 80))):
        moving, still = (percent_of_a_core(workers, size, moving=each) for each in (True, False))
        print(f"{workers:7}  {size[0]:5}x{size[1]}  {moving:17.2f}%  {still:15.2f}%")


if __name__ == "__main__":
    main()
