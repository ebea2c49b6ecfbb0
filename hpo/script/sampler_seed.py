"""Making a study repeat when its script has seeded its sampler."""

from __future__ import annotations

import hashlib

from optuna.samplers import BaseSampler

from ...storage.optuna_private import generators_of, seeds_of


def seed_from(sampler: BaseSampler) -> int | None:
    """A seed for the study, and so for its trials, that follows from the sampler's own."""
    states = [generator.get_state(legacy=False)["state"] for generator in generators_of(sampler)]
    found = [*seeds_of(sampler), *((state["key"].tobytes(), state["pos"]) for state in states)]
    return _number(found) if found else None


def reseed_repeatably(sampler: BaseSampler, *source: int) -> None:
    for index, generator in enumerate(generators_of(sampler)):
        generator.seed(_number([*source, index]))


def _number(source: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(source).encode()).digest()[:4], "big") >> 1
