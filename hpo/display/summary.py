"""What a study has found, in words. The report shows the same sentences."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import optuna
from optuna.trial import FrozenTrial, TrialState

from ...observers.formatting import counted, duration, params_text, values_text
from ..analysis.advice import advise
from ..analysis.confirmation import Candidate, Confirmation
from ..analysis.study_results import INFEASIBLE, JUDGED, StudyResults
from .tables import aligned, paragraphs, wrap, wrapped_table

_MOST_BEST = 3
_MOST_OF_FRONT = 10
_MOST_EFFECTS = 5


def summarize(optuna_study: optuna.Study) -> str:
    """The outcomes, the epochs saved, the best trials, the parameters that mattered, and advice."""
    study = StudyResults.of(optuna_study)
    ended = [number for number, status in study.statuses.items() if status.outcome]  # Or paused.
    if not ended:
        return wrap(f"Study {study.name}: no trial has ended.")
    spent = f" in {duration(study.worker_seconds)} of worker time" if study.worker_seconds else ""
    outcomes = Counter(study.outcomes[number] for number in ended).most_common()
    totals = [
        f"Study {study.name}: {counted(len(ended), 'trial')}{spent}",
        f"Outcomes: {', '.join(f'{count:,} {outcome}' for outcome, count in outcomes)}",
        *savings(study),
        *several_versions(study.code_versions),
    ]
    for outcome, message, (*others, number) in study.failures[:1]:
        who = f"Trial {number}" + (f" and {counted(len(others), 'other')}" if others else "")
        totals.append(f"{who} {'diverged:' if outcome == 'diverged' else 'failed with'} {message}")
    advice = [wrap(text, first="  - ", later="    ") for text in advise(study)]
    return paragraphs(
        map(wrap, totals),
        _best(study) if study.best else [why_no_best(study)],
        map(wrap, against_baseline(study)),
        *(_mattered(study, objective) for objective in range(len(study.metrics))),
        advice and ["Advice", *advice],
    )


def savings(study: StudyResults) -> list[str]:
    """The folds and epochs trained, and those that pruning and early stopping saved."""
    ended = [t for t in study.statuses.values() if t.outcome and t.state != "failed"]
    # An objective that only calls `trial.report` has no plan, but its complete trials show one.
    longest = max((t.epochs_trained or 0 for t in ended if t.state == "complete"), default=0)
    folds = [(t.state, t.folds_trained, t.folds_planned) for t in ended]
    epochs = [
        (t.state, t.epochs_trained, t.epochs_planned or (longest if t.state == "pruned" else 0))
        for t in ended
    ]
    return [*_saved("Folds", folds), *_saved("Epochs", epochs)]


def _saved(unit: str, trials: Sequence[tuple[str, int | None, int | None]]) -> Iterator[str]:
    saved: Counter[str] = Counter()
    for state, done, plan in trials:
        if done is not None and state != "waiting":  # A paused trial may yet go on.
            cause = "pruning" if state == "pruned" else "early stopping"
            saved[cause] += max((plan or 0) - done, 0)
    trained = sum(done or 0 for _, done, _ in trials)
    if causes := ", ".join(f"{count:,} by {cause}" for cause, count in (+saved).most_common()):
        plan = trained + saved.total()
        yield f"{unit}: {trained:,} of {plan:,} trained; {1 - trained / plan:.0%} saved ({causes})"
    elif trained:
        yield f"{unit}: {trained:,} trained"


def several_versions(code_versions: Iterable[tuple[TrialState, int]]) -> list[str]:
    """A sentence, if the trials that are ranked together ran different code."""
    counts = sorted(Counter(version for state, version in code_versions if state in JUDGED).items())
    each = ", ".join(f"{counted(count, 'trial')} of version {version}" for version, count in counts)
    return [f"The study holds {len(counts)} versions of its code: {each}."] if counts[1:] else []


def why_no_best(study: StudyResults) -> str:
    if INFEASIBLE in study.outcomes.values():
        return "No complete trial meets the constraints."
    has_ended = any(trial.state.is_finished() for trial in study.trials)
    return "No trial is complete." if has_ended else "No trial has ended."


def shown_front(study: StudyResults) -> list[FrozenTrial]:
    """A few trials of the Pareto front, spread from one end of it to the other."""
    front, shown = study.best, min(len(study.best), _MOST_OF_FRONT)
    return [front[index * (len(front) - 1) // max(shown - 1, 1)] for index in range(shown)]


def against_baseline(study: StudyResults) -> list[str]:
    if (baseline := study.baseline) is None:
        return []
    if baseline.state is not TrialState.COMPLETE:
        return [f"The baseline, trial {baseline.number}, has no result to compare with."]
    line = f"The baseline, trial {baseline.number}, gave {values_text(baseline.values, 6)}."
    if study.outcomes[baseline.number] == INFEASIBLE:
        return [f"{line} It breaks a constraint."]
    if study.winner is None:
        return [line]
    gain, size = study.losses(baseline)[0] - study.losses(study.winner)[0], abs(baseline.values[0])
    if not gain > 0:
        return [f"{line} No trial has beaten it."]
    share = f" ({gain / size:.1%})" if 0 < size < math.inf else ""
    return [f"{line} Trial {study.winner.number} is better by {gain:.4g}{share}."]


def _best(study: StudyResults) -> list[str]:
    feasible = "feasible " * (INFEASIBLE in study.outcomes.values())
    title, best = f"Best {feasible}trials", study.ranked[:_MOST_BEST]
    if not study.has_one_objective:
        best = shown_front(study)
        spread = f"{len(best)} spread over its " if len(best) < len(study.best) else ""
        title = f"Pareto front ({spread}{counted(len(study.best), f'{feasible}trial')})"
    values = "Value" if study.has_one_objective else "Values"
    values = ", ".join(study.metrics) if study.has_names else values
    rows = [(str(t.number), values_text(t.values, 6), params_text(t.params)) for t in best]
    return [title, *wrapped_table([("Trial", values, "Parameters"), *rows])]


def _mattered(study: StudyResults, objective: int) -> list[str]:
    effects = study.importance[objective].effects[:_MOST_EFFECTS]
    rows = [(e.name, f"{e.share:4.0%}", e.among_best) for e in effects if e.share >= 0.01]
    which = "" if study.has_one_objective else f" for {study.metrics[objective]}"
    return [wrap(f"Parameters that mattered{which}"), *wrapped_table(rows)] if rows else []


# A confirmation in words, for the command and for the report.

_USE_THE_SEED = (
    'If it sets a seed of its own, remove that line, or pass it trial.user_attrs["yard:seed"]. '
    "A sweep file's command gets the seed as {seed}."
)


def describe(confirmation: Confirmation) -> str:
    header = ("Trial", "Mean", "95% interval", "In the study", "")
    lines = [f"  {line}".rstrip() for line in aligned([header, *candidate_rows(confirmation)])]
    seeds, candidates = confirmation.seeds, confirmation.candidates
    settings = [f"Trial {each.number}: {params_text(each.params)}" for each in candidates]
    return paragraphs(
        [f"The best settings, each on the same {counted(len(seeds), 'fresh seed')}", *lines],
        (wrap(text, later="") for text in conclusions(confirmation)),
        map(wrap, [*settings, f"Seeds: {' '.join(map(str, seeds))}"]),
    )


def candidate_rows(confirmation: Confirmation) -> Iterator[tuple[str, ...]]:
    """Each one's number, mean, interval, value in the study, and standing."""
    for place, candidate in enumerate(confirmation.candidates):
        standing = "best" if place == 0 else "tied" if candidate.tied else "worse"
        standing = standing if candidate.feasible else "infeasible"
        has_mean = candidate.mean is not None and not math.isnan(candidate.mean)
        yield (
            str(candidate.number),
            "-" if candidate.mean is None else f"{candidate.mean:.5g}",
            "-" if candidate.low is None else f"{candidate.low:.5g} to {candidate.high:.5g}",
            f"{candidate.value:.5g}",
            standing if not confirmation.ignores_seed and (has_mean or not candidate.tied) else "",
        )


def conclusions(confirmation: Confirmation) -> Iterator[str]:
    """Whole sentences, the most important first."""
    if confirmation.ignores_seed:
        yield (
            "Warning: every seed gave the same value, so the objective ignores the seed and these "
            f"runs say nothing about luck. {_USE_THE_SEED}"
        )
    else:
        yield from _findings(confirmation)
    seeds = counted(len(confirmation.seeds), "seed")
    for candidate in confirmation.candidates:
        if broken := confirmation.infeasible.count(candidate.number):
            yield f"Trial {candidate.number} broke a constraint on {broken} of {seeds}."
        if spoiled := sum(map(math.isnan, candidate.known)):
            yield (
                f"Trial {candidate.number} diverged or pruned itself on {spoiled} of {seeds}, so "
                "it has no mean."
            )
    if missing := [c for c in confirmation.candidates if None in c.values]:
        count = sum(candidate.values.count(None) for candidate in missing)
        yield (
            f"Warning: {counted(count, 'run')} of {_trials(missing)} failed or did not end. The "
            "same `trialyard confirm` trains them. Until then, the means leave out those seeds."
        )
    if confirmation.drawn_names:
        yield (
            f"Warning: the objective now asks for {', '.join(map(repr, confirmation.drawn_names))}"
            ", which the study's trials did not have. Each run drew its own at random."
        )


def _findings(confirmation: Confirmation) -> Iterator[str]:
    """How the candidates rank, and how much the study's value flattered its winner."""
    if confirmation.own_seed is not None:
        yield (
            f"Warning: every run seeded torch with {confirmation.own_seed}, so the objective "
            f"partly ignores the seed, and the intervals may be too narrow. {_USE_THE_SEED}"
        )
    first, *rest = confirmation.candidates
    winner = next(c for c in confirmation.candidates if c.number == confirmation.winner)
    tied, beaten = ([c for c in rest if c.known and c.tied == tie] for tie in (True, False))
    if first.mean is not None and not math.isnan(first.mean) and (tied or beaten):
        text = f"Trial {first.number} has the best mean"
        text += " of the feasible ones" * (first.feasible and not all(c.feasible for c in rest))
        text += "." if first is winner else f", though the study chose trial {winner.number}."
        text += f" It is better than {_trials(beaten)}." if beaten else ""
        if tied:
            text += f" It is tied with {_trials(tied)}; more --seeds may tell them apart."
        yield text
    if confirmation.is_changed:
        yield (
            "These runs have other code, data or arguments than the study's trials had, so they "
            "do not show whether its value was lucky."
        )
    elif winner.mean is not None and math.isfinite(gap := winner.value - winner.mean):
        how = f"did not flatter trial {winner.number}"
        if (gap if confirmation.maximize else -gap) > 0:
            how = f"flattered trial {winner.number} by {abs(gap):.3g}"
        gave = f"it gave {winner.value:.5g}, and fresh seeds {winner.mean:.5g}"
        yield f"The study's value {how}: {gave}."


def _trials(candidates: Sequence[Candidate]) -> str:
    *rest, last = (str(candidate.number) for candidate in candidates)
    return f"trials {', '.join(rest)} and {last}" if rest else f"trial {last}"
