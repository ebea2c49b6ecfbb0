"""How many epochs the default policy needs, with and without pausing, beside others.

    python benchmarks/epochs/run.py                                  # the tables committed here
    python benchmarks/epochs/run.py FOLDER --policies pause prune default --workers 4

It prints Markdown tables. The measure is replay.py's; simulate.py adds the rest.
"""

from __future__ import annotations

import argparse
import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import replay
from asha import Asha
from simulate import Setting, simulate

import trialyard.hpo.policy
from trialyard.hpo import CurvePruner, CurveSampler
from trialyard.hpo.pausing import PauseScheduler

HERE = Path(__file__).parent
PAIR = replay.Policy(lambda seed, epochs: (CurveSampler(seed), CurvePruner(epochs)))
POLICIES = {  # A label, a sampler and pruner, and a scheduler.
    "pause": ("trialyard", PAIR, PauseScheduler),
    "prune": ("trialyard --no-pause", PAIR, None),
    "default": ("TPE, median (Optuna's default)", replay.BASELINES["default"], None),
    "asha": ("Random, ASHA with promotion", replay.BASELINES["random_sha3"], Asha),
    "hyperband": ("TPE, Hyperband", replay.BASELINES["tpe_hyperband"], None),
    "halving": ("TPE, successive halving", replay.BASELINES["tpe_sha3"], None),
    "unpruned": ("TPE, no pruner", replay.BASELINES["tpe_unpruned"], None),
}

# The policy's constants were fitted without these tables.
HELD_OUT = (
    *("gru64", "embed128", "167168", "3945", "resnet_cifar10"),
    *("digits-step", "fashion-cosine", "teacher-wsd"),
)

Results = list[dict[str, Any]]


class Bench:
    """Runs studies, and keeps them in ``cache`` so that a second run only does what is new."""

    def __init__(self, cache: Path | None) -> None:
        self._cache = cache
        lines = cache.read_text().splitlines() if cache and cache.exists() else []
        self._known = {result["key"]: result for result in map(json.loads, lines)}
        sources = sorted(Path(trialyard.hpo.policy.__file__).parent.glob("*.py"))
        sources.append(Path(trialyard.hpo.pausing.__file__))
        self._version = hashlib.sha256(b"".join(p.read_bytes() for p in sources)).hexdigest()[:8]

    def run(self, path: Path, policy: str, seed: int, setting: Setting) -> dict[str, Any]:
        _, pair, scheduler = POLICIES[policy]
        key = f"{path.stem} {policy} {self._version if pair is PAIR else '-'} {seed} {setting}"
        if key not in self._known:
            self._known[key] = {"key": key} | simulate(path, pair, seed, setting, scheduler)
            if self._cache:
                with self._cache.open("a") as file:
                    print(json.dumps(self._known[key]), file=file)
        return self._known[key] | {"table": path.stem, "seed": seed}


def table_paths(parser: argparse.ArgumentParser, given: Sequence[Path]) -> list[Path]:
    paths = []
    for path in given:
        if not (found := [path] if path.is_file() else sorted(path.glob("*.npz"))):
            parser.error(f"{path} holds no .npz tables")
        paths += found
    return paths


def siblings(path: Path, paths: Sequence[Path]) -> list[Path]:
    """Other tasks with the same parameters. Two metrics of one recording are not two tasks."""

    def kind(name: str) -> str:
        family, _, rest = name.partition("-")
        return family if family in ("taskset", "yahpo") else rest

    return [other for other in paths if other != path and kind(other.stem) == kind(path.stem)]


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def cost(results: Results) -> str:
    if not results:
        return ""
    missed = np.mean([result["costs"][-1] >= replay.CAP for result in results])
    return f"{np.exp(np.log(replay.table_costs(results)).mean()):.2f} ({missed:.1%})"


def print_costs(results: dict[str, Results]) -> None:
    first = next(iter(results))
    titles = ["Policy", "Cost (missed)", "On held-out tables", "Starts", "Resumes"]
    header(*titles, f"Speed-up of {first} (95% interval; worst table)")
    for label, runs in results.items():
        held_out = [run for run in runs if any(part in run["table"] for part in HELD_OUT)]
        counts = (f"{np.mean([run[key] for run in runs]):.0f}" for key in ("starts", "resumes"))
        gain = replay.speed_up(results[first], runs)
        row(
            label,
            cost(runs),
            cost(held_out),
            *counts,
            "{:.2f} ({:.2f}–{:.2f}; {:.2f})".format(*gain),
        )
    header("Table", *results)
    costs = [replay.table_costs(runs) for runs in results.values()]
    for name, *cells in zip(sorted({run["table"] for run in results[first]}), *costs, strict=True):
        row(name, *(f"{cell:.1f}" for cell in cells))


def print_regrets(results: dict[str, Results], seeds: int) -> None:
    header("Policy", "Regret ± standard error", "Full trials", "Resumes")
    for label, runs in results.items():
        regret = np.array([run["regret"] for run in runs])
        per_table = regret.reshape(seeds, -1)
        error = np.sqrt(per_table.var(axis=0, ddof=min(1, seeds - 1)).mean() / len(regret))
        work, resumes = np.mean([(run["work"][-1], run["resumes"]) for run in runs], axis=0)
        row(label, f"{regret.mean():.1%} ± {error:.1%}", f"{work:.1f}", f"{resumes:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("tables", type=Path, nargs="*", default=[HERE / "tables"], help="tables, or their folders")
    add("--policies", nargs="+", choices=POLICIES, default=["pause", "prune", "default", "asha"])
    add("--seeds", type=int, default=20)
    add("--first-seed", type=int, default=0)
    add("--workers", type=int, default=1)
    add("--rows", choices=("fresh", "nearest"), default="fresh")
    add("--trials", type=int, help="run this many, and report regret")
    add("--shows-rates", action="store_true", help="tell the policy of a table's schedule")
    add("--set-up", type=float, default=0, help="the epochs that a start or a resume costs")
    add("--costs", action="store_true", help="epochs take from 1 to 10 times as long, by size")
    add("--hide-costs", action="store_true", help="do not tell the policy of those two")
    add("--earlier", choices=("related", "misleading"), help="start from a sibling table's study")
    add("--cache", type=Path, help="keep every study in this JSON lines file")
    args = parser.parse_args()
    if args.seeds < 1 or args.workers < 1:
        parser.error("--seeds and --workers must be 1 or more")
    paths = table_paths(parser, args.tables)
    if args.earlier and not (paths := [path for path in paths if siblings(path, paths)]):
        parser.error("--earlier needs two tables with the same parameters")

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    setting = Setting(args.workers, args.rows, args.trials, None, args.shows_rates, args.set_up)
    setting = replace(setting, costs=args.costs, shows_costs=not args.hide_costs)
    bench, results = Bench(args.cache), {POLICIES[policy][0]: [] for policy in args.policies}
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    for seed, path in ((seed, path) for seed in seeds for path in paths):
        if args.earlier:
            others = siblings(path, paths)
            misleading = args.earlier == "misleading"
            setting = replace(setting, earlier=others[seed % len(others)], misleading=misleading)
        for policy in args.policies:
            results[POLICIES[policy][0]].append(bench.run(path, policy, seed, setting))
    if args.trials:
        print_regrets(results, args.seeds)
    else:
        print_costs(results)


if __name__ == "__main__":
    main()
