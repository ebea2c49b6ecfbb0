"""How many epochs the default sampler and pruner need, beside stock Optuna's.

    python benchmarks/epochs/run.py                # the tables committed here
    python benchmarks/epochs/run.py MORE_TABLES    # and a folder of others, in replay.py's format

It prints Markdown tables. The measure is replay.py's; simulate.py adds workers and budgets.
"""

from __future__ import annotations

import argparse
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import replay
from plot import draw
from simulate import Setting, simulate

import trialyard.hpo.policy
from trialyard.hpo import CurvePruner, CurveSampler

HERE = Path(__file__).parent
POLICIES = replay.BASELINES | {
    "curve": replay.Policy(lambda seed, epochs: (CurveSampler(seed), CurvePruner(epochs)))
}
LABELS = {
    "curve": "CurveSampler, CurvePruner",
    "default": "TPE, median (Optuna's default)",
    "tpe_hyperband": "TPE, Hyperband",
    "tpe_sha3": "TPE, successive halving",
}
PLOT_WORK = 20

# The policy's constants were fitted without these tables.
HELD_OUT = ("gru64", "embed128", "167168", "3945", "resnet_cifar10", "fashion")
RECORDED_HERE = ("digits", "fashion")
GROUPS = {
    "All": lambda name: True,
    "Held out": lambda name: any(part in name for part in HELD_OUT),
    "Outside tables": lambda name: not name.startswith(RECORDED_HERE),
    "Outside, recorded runs": lambda name: not name.startswith((*RECORDED_HERE, "yahpo")),
    "Outside, surrogate": lambda name: name.startswith("yahpo"),
    "Recorded here": lambda name: name.startswith(RECORDED_HERE),
}

Results = list[dict[str, Any]]


class Bench:
    """Runs studies, and keeps them in ``cache`` so that a second run only does what is new."""

    def __init__(self, paths: Sequence[Path], cache: Path | None) -> None:
        self.paths, self._cache = paths, cache
        lines = cache.read_text().splitlines() if cache and cache.exists() else []
        self._known = {result["key"]: result for result in map(json.loads, lines)}
        sources = sorted(Path(trialyard.hpo.policy.__file__).parent.glob("*.py"))
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
        self._versions = {"curve": f"curve-{digest[:8]}"}

    def run(self, policy: str, seeds: int, setting: Setting) -> Results:
        results = []
        for seed in range(seeds):
            for path in self.paths:
                key = f"{path.stem} {self._versions.get(policy, policy)} {seed} {setting}"
                if key not in self._known:
                    self._known[key] = {"key": key} | simulate(
                        path, POLICIES[policy], seed, setting
                    )
                    if self._cache:
                        with self._cache.open("a") as file:
                            print(json.dumps(self._known[key]), file=file)
                results.append(self._known[key] | {"table": path.stem, "seed": seed})
        return results

    def long(self, policy: str, seeds: int) -> Results:
        """One worker, far enough for the plot, and for the trial counts where they are needed."""
        trials = 0 if policy.startswith("tpe_") else 100
        return self.run(policy, seeds, Setting(least_trials=trials, least_work=PLOT_WORK))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(title: str, *cells: str) -> None:
    print(f"\n## {title}\n")
    row(*cells)
    print("|---" * len(cells) + "|")


def as_runs(results: Results, group: str = "All") -> list[replay.Run]:
    return [
        replay.Run(r["table"], r["seed"], r["costs"], [], [], len(r["work"]), 0, 0)
        for r in results
        if GROUPS[group](r["table"])
    ]


def cost(runs: Sequence[replay.Run]) -> str:
    missed = np.mean([run.costs[-1] >= replay.CAP for run in runs])
    return f"{np.exp(np.log(replay.table_costs(runs)).mean()):.1f} ({missed:.0%})"


def compare(title: str, results: dict[str, Results]) -> None:
    groups = [group for group in GROUPS if as_runs(results["curve"], group)]
    header(f"{title}: cost in full trials (missed)", "Tables", *(LABELS[p] for p in results))
    for group in groups:
        row(group, *(cost(as_runs(runs, group)) for runs in results.values()))
    peers = [policy for policy in results if policy != "curve"]
    header(f"{title}: speed-up (95% interval; worst table)", "Tables", *(LABELS[p] for p in peers))
    for group in groups:
        ours = as_runs(results["curve"], group)
        gains = [replay.speed_up(ours, as_runs(results[peer], group)) for peer in peers]
        row(group, *("{:.2f} ({:.2f}–{:.2f}; {:.2f})".format(*gain) for gain in gains))


def by_table(results: dict[str, Results]) -> None:
    header("Each table: cost in full trials", "Table", *(LABELS[policy] for policy in results))
    costs = [replay.table_costs(as_runs(runs)) for runs in results.values()]
    names = sorted({result["table"] for result in results["curve"]})
    for name, *cells in zip(names, *costs, strict=True):
        row(name, *(f"{cell:.1f}" for cell in cells))


def by_trials(bench: Bench, seeds: int) -> None:
    header("A fixed number of trials", "Trials", "Policy", "Regret ± standard error", "Full trials")
    for trials in (30, 100):
        for label, results in (
            (LABELS["default"], bench.long("default", seeds)),
            ("The pair, told the budget", bench.run("curve", seeds, Setting(trials=trials))),
            ("The pair, not told", bench.long("curve", seeds)),
        ):
            last = [min(trials, len(result["work"])) - 1 for result in results]
            regret, work = (
                np.array([result[key][i] for result, i in zip(results, last, strict=True)])
                for key in ("regret", "work")
            )
            per_table = regret.reshape(seeds, -1)
            error = np.sqrt(per_table.var(axis=0, ddof=min(1, seeds - 1)).mean() / len(regret))
            row(trials, label, f"{regret.mean():.1%} ± {error:.1%}", f"{work.mean():.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tables", type=Path, nargs="*", help="folders of further tables")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--workers-seeds", type=int, default=6, help="for 4 workers; 0 skips")
    parser.add_argument("--nearest-seeds", type=int, default=1, help="for nearest rows; 0 skips")
    parser.add_argument("--cache", type=Path, help="keep every study in this JSON lines file")
    parser.add_argument("--plot", type=Path, help="draw regret against epochs in this SVG file")
    args = parser.parse_args()
    if args.seeds < 1:
        parser.error("--seeds must be 1 or more")
    paths = []
    for folder in (*args.tables, HERE / "tables"):
        if not (found := sorted(folder.glob("*.npz"))):
            parser.error(f"{folder} holds no .npz tables")
        paths += found

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    bench = Bench(paths, args.cache)
    results = {policy: bench.long(policy, args.seeds) for policy in LABELS}
    compare("One worker", results)
    by_table(results)
    if args.plot:
        args.plot.write_text(draw({LABELS[p]: runs for p, runs in results.items()}, PLOT_WORK))
    by_trials(bench, args.seeds)
    for title, seeds, setting in (
        ("Four workers", args.workers_seeds, Setting(workers=4)),
        ("Nearest rows", args.nearest_seeds, Setting(rows="nearest")),
    ):
        if seeds > 0:
            compare(title, {policy: bench.run(policy, seeds, setting) for policy in LABELS})


if __name__ == "__main__":
    main()
