"""CPU time in the client: ``Storage`` beside Optuna's own storages, taking turns in one run.

python benchmarks/storage_overhead.py [--rounds 30]
"""

import argparse
import statistics
import tempfile
import time
from contextlib import ExitStack

import optuna
from filled import fill, made_up_trials, objective
from optuna.storages.journal import JournalFileBackend, JournalStorage
from servers import Server

from trialyard.storage import Storage

STORED, RUNNING, STEPS = 1000, 31, 200


class ReadsEveryTrial(optuna.pruners.BasePruner):
    """Our worst case: at each report it wants all the running trials' curves."""

    def prune(self, study, trial):
        return not study.get_trials(deepcopy=False)


# Halving looks at other trials only at its rungs, so its median report is a bare write.
PRUNERS = (
    optuna.pruners.MedianPruner(),
    ReadsEveryTrial(),
    optuna.pruners.SuccessiveHalvingPruner(),
)


def cpu_ms(work):
    began = time.process_time()
    work()
    return 1000 * (time.process_time() - began)


def whole_trials(storages, rounds):
    studies = {
        label: optuna.load_study(
            study_name="study",
            storage=storage,
            sampler=optuna.samplers.TPESampler(seed=0),
            pruner=optuna.pruners.MedianPruner(),
        )
        for label, storage in storages.items()
    }
    times = {label: [] for label in studies}
    for _ in range(rounds + 1):  # The first round loads the study, and is left out.
        for label, study in studies.items():
            times[label].append(cpu_ms(lambda study=study: study.optimize(objective, n_trials=1)))
    return {label: statistics.median(found[1:]) for label, found in times.items()}


def busy_reports(url, pruner, rounds):
    """Before each timed report, every one of the other running trials has reported again."""
    curve = {step: 1 / (1 + step) for step in range(STEPS)}
    running = optuna.trial.TrialState.RUNNING
    others = [optuna.trial.create_trial(state=running, intermediate_values=curve)] * RUNNING
    fill(url, [*made_up_trials(10), *others], name=(name := type(pruner).__name__))
    peer = Storage(url)
    ids = [t._trial_id for t in optuna.load_study(study_name=name, storage=peer).trials[10:]]
    trials = {
        label: optuna.load_study(study_name=name, storage=storage, pruner=pruner).ask()
        for label, storage in (("stock", url), ("ours", Storage(url)))
    }
    times = {label: [] for label in trials}
    for step in range(rounds + 1):
        for trial_id in ids:
            peer.set_trial_intermediate_value(trial_id, STEPS + step, 0.0)
        for label, trial in trials.items():
            times[label].append(
                cpu_ms(lambda t=trial, s=step: (t.report(0.0, s), t.should_prune()))
            )
    return {label: statistics.median(found[1:]) for label, found in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=30)
    rounds = parser.parse_args().rounds
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        postgres = stack.enter_context(Server("postgres"))
        new_url = {
            "SQLite": lambda: f"sqlite:///{tempfile.mkdtemp(dir=folder)}/s.db",
            "PostgreSQL": postgres.new_database,
        }
        storages = {
            "in memory": optuna.storages.InMemoryStorage(),
            "JournalStorage": JournalStorage(JournalFileBackend(f"{folder}/journal")),
        }
        for storage in storages.values():
            study = optuna.create_study(storage=storage, study_name="study")
            study.add_trials(made_up_trials(STORED))
        for kind, make in new_url.items():
            for side, open_ in (("stock", optuna.storages.RDBStorage), ("ours", Storage)):
                fill(url := make(), made_up_trials(STORED))
                storages[f"{kind} {side}"] = open_(url)
        found = whole_trials(storages, rounds)
        print(f"A trial with 5 parameters and 20 reports, {STORED} trials stored (median ms)")
        for label, ms in found.items():
            stock = found.get(label.replace("ours", "stock"))
            print(f"  {label:18}{ms:8.1f}" + f"   {ms / stock:.3f} of stock" * ("ours" in label))
        print(
            f"report and should_prune beside {RUNNING} running trials of {STEPS} steps (median ms)"
        )
        for kind, make in new_url.items():
            for pruner in PRUNERS:
                ms = busy_reports(make(), pruner, rounds)
                print(
                    f"  {kind:11}{type(pruner).__name__:24} stock {ms['stock']:6.1f}"
                    f"  ours {ms['ours']:5.2f}   {ms['ours'] / ms['stock']:.3f} of stock"
                )


if __name__ == "__main__":
    main()
