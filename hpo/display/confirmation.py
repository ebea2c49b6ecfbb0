"""A confirmation in words, for the command and for the report."""

import math
from collections.abc import Iterator, Sequence

from ...observers.formatting import counted, params_text
from ..analysis.confirmation import Candidate, Confirmation
from .tables import aligned, paragraphs, wrap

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
    if winner.mean is not None and math.isfinite(gap := winner.value - winner.mean):
        how = f"did not flatter trial {winner.number}"
        if (gap if confirmation.maximize else -gap) > 0:
            how = f"flattered trial {winner.number} by {abs(gap):.3g}"
        gave = f"it gave {winner.value:.5g}, and fresh seeds {winner.mean:.5g}"
        yield f"The study's value {how}: {gave}."


def _trials(candidates: Sequence[Candidate]) -> str:
    *rest, last = (str(candidate.number) for candidate in candidates)
    return f"trials {', '.join(rest)} and {last}" if rest else f"trial {last}"
