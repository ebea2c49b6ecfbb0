"""A confirmation in words, for the command and for the report."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ...observers.formatting import counted, params_text
from ..analysis.confirmation import Candidate, Confirmation
from .summary import aligned, wrap

_USE_THE_SEED = (
    'If it sets a seed of its own, remove that line, or pass it trial.user_attrs["yard:seed"]. '
    "A sweep file's command gets the seed as {seed}."
)


def describe(confirmation: Confirmation) -> str:
    header = ("Trial", "Mean", "95% interval", "In the study", "")
    lines = [f"  {line}".rstrip() for line in aligned([header, *candidate_rows(confirmation)])]
    settings = (f"Trial {c.number}: {params_text(c.params)}" for c in confirmation.candidates)
    seeds = confirmation.seeds
    parts = [
        [f"The best settings, each on the same {counted(len(seeds), 'fresh seed')}", *lines],
        [line for text in conclusions(confirmation) for line in wrap(text, later="")],
        [
            line
            for text in (*settings, f"Seeds: {' '.join(map(str, seeds))}")
            for line in wrap(text)
        ],
    ]
    return "\n\n".join("\n".join(part) for part in parts if part)


def candidate_rows(confirmation: Confirmation) -> Iterator[tuple[str, ...]]:
    """Each one's number, mean, interval, value in the study, and standing."""
    for place, candidate in enumerate(confirmation.candidates):
        standing = "best" if place == 0 else "tied" if candidate.tied else "worse"
        yield (
            str(candidate.number),
            "-" if candidate.mean is None else f"{candidate.mean:.5g}",
            "-" if candidate.low is None else f"{candidate.low:.5g} to {candidate.high:.5g}",
            f"{candidate.value:.5g}",
            "" if confirmation.ignores_seed or candidate.mean is None else standing,
        )


def conclusions(confirmation: Confirmation) -> list[str]:
    """Whole sentences, the most important first."""
    if confirmation.ignores_seed:
        findings = [
            "Warning: every seed gave the same value, so the objective ignores the seed and these "
            f"runs say nothing about luck. {_USE_THE_SEED}"
        ]
    else:
        findings = [*_ranking(confirmation), *_flattery(confirmation)]
        if confirmation.own_seed is not None:
            findings.insert(
                0,
                f"Warning: every run seeded torch with {confirmation.own_seed}, so the objective "
                f"partly ignores the seed, and the intervals may be too narrow. {_USE_THE_SEED}",
            )
    return [*findings, *_gaps(confirmation)]


def _ranking(confirmation: Confirmation) -> list[str]:
    first, *rest = confirmation.candidates
    others = [candidate for candidate in rest if candidate.known]
    if first.mean is None or math.isnan(first.mean) or not others:
        return []
    lead = f"Trial {first.number} has the best mean"
    if first.number != confirmation.winner:
        lead += f", though the study chose trial {confirmation.winner}"
    tied, beaten = [c for c in others if c.tied], [c for c in others if not c.tied]
    sentences = [f"{lead}."]
    if beaten:
        sentences.append(f"It is better than {_trials(beaten)}.")
    if tied:
        sentences.append(f"It is tied with {_trials(tied)}; more --seeds may tell them apart.")
    return [" ".join(sentences)]


def _flattery(confirmation: Confirmation) -> list[str]:
    winner = next(c for c in confirmation.candidates if c.number == confirmation.winner)
    if winner.mean is None or not math.isfinite(gap := winner.value - winner.mean):
        return []
    gap = gap if confirmation.maximize else -gap
    how = f"flattered trial {winner.number} by {gap:.3g}"
    if gap <= 0:
        how = f"did not flatter trial {winner.number}"
    return [
        f"The study's value {how}: it gave {winner.value:.5g}, and fresh seeds {winner.mean:.5g}."
    ]


def _gaps(confirmation: Confirmation) -> list[str]:
    notes, seeds = [], counted(len(confirmation.seeds), "seed")
    for candidate in confirmation.candidates:
        if spoiled := sum(map(math.isnan, candidate.known)):
            notes.append(
                f"Trial {candidate.number} diverged or pruned itself on {spoiled} of {seeds}, so "
                "it has no mean."
            )
    if missing := [c for c in confirmation.candidates if None in c.values]:
        count = sum(candidate.values.count(None) for candidate in missing)
        notes.append(
            f"Warning: {counted(count, 'run')} of {_trials(missing)} failed or did not end. The "
            "same `trialyard confirm` trains them. Until then, the means leave out those seeds."
        )
    if confirmation.is_mixed:
        notes.append(
            "Warning: the script was edited between these runs. If that changed the training, "
            "`trialyard delete` the study that holds them, and confirm again."
        )
    if confirmation.drawn_names:
        notes.append(
            f"Warning: the objective now asks for {', '.join(map(repr, confirmation.drawn_names))}"
            ", which the study's trials did not have. Each run drew its own at random."
        )
    return notes


def _trials(candidates: Sequence[Candidate]) -> str:
    *rest, last = (str(candidate.number) for candidate in candidates)
    return f"trials {', '.join(rest)} and {last}" if rest else f"trial {last}"
