"""Train random settings of the task to the end and store their curves as tables.

    python benchmarks/epochs/record.py digits
    python benchmarks/epochs/record.py fashion

Each recording gives two tables, one scored by loss and one by error rate. Beside replay.py's
``val`` and ``params`` they hold ``settings``: each row's parameters as JSON.
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np
import optuna
import task
import torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", choices=("digits", "fashion"))
    parser.add_argument("--rows", type=int, default=600)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "tables")
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    data = task.load(args.data)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=len(data[0])))
    settings = [task.suggest(study.ask()) for _ in range(args.rows)]
    curves = np.full((args.rows, task.EPOCHS, 2), np.nan, dtype=np.float32)
    for row, params in enumerate(settings):
        for epoch, (loss, error) in enumerate(task.train(params, data, seed=row)):
            if not math.isfinite(loss):
                break
            curves[row, epoch] = loss, error

    # replay.py only ranks each column: an absent parameter sorts first, a category by its name.
    names = sorted({name for params in settings for name in params})
    columns = [[params.get(name, -1) for params in settings] for name in names]
    ranks = np.column_stack([np.unique(column, return_inverse=True)[1] for column in columns])
    for index, metric in enumerate(("loss", "error")):
        np.savez_compressed(
            args.out / f"{args.data}-{metric}.npz",
            version=1,
            val=curves[:, :, index],
            params=ranks.astype(np.int16),
            param_names=names,
            settings=json.dumps(settings).encode(),
        )


if __name__ == "__main__":
    main()
