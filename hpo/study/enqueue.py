"""Putting trials in a study's queue, all of them or none."""

from collections.abc import Mapping, Sequence
from typing import Any

from optuna.trial import FrozenTrial, TrialState, create_trial

from ...storage import attrs
from ...storage.optuna_private import FIXED_PARAMS
from ...storage.overview import count_trials
from ...storage.rows.study_rows import read_budget
from ...storage.rows.trial_rows import insert_trial
from ...storage.sql.connection import Session
from ...trials.parsing import MARKS
from ..errors import UsageError
from .locator import StudyLocator
from .param_values import InvalidParam, KnownParams, Text


def parse_words(words: Sequence[str], space: KnownParams) -> dict[str, Any]:
    """One trial's parameters, from ``NAME=VALUE`` words."""
    params: dict[str, Any] = {}
    for word in words:
        cuts = [index for index, character in enumerate(word) if character == "="]
        cut = next((i for i in reversed(cuts) if word[:i] in space), cuts[0] if cuts else 0)
        written, text = word[:cut], word[cut + 1 :]
        if not cuts or not (written.strip() or written in space):
            raise UsageError(f"{word!r:.80} is not NAME=VALUE, as in lr=0.01. A file needs --from.")
        try:
            name = space.name(written)
            if name in params:
                raise InvalidParam(f"{name!r} is given twice. For several trials, use --from FILE.")
            if not text.strip():
                raise InvalidParam("it has no value. Leave it out, and the sampler chooses one.")
            params[name] = space.value(name, Text(text, MARKS if "," in text else "."))
        except InvalidParam as error:
            raise UsageError(f"{word!r:.80}: {error}") from None
    return params


def params_of(trial: FrozenTrial) -> dict[str, Any]:
    """Those that it drew, and those that it was queued with and never asked for."""
    unfitted = attrs.FROM_TRIAL in trial.user_attrs  # What it did not draw may not fit its study.
    return {**({} if unfitted else trial.system_attrs.get(FIXED_PARAMS, {})), **trial.params}


def waiting_trial(
    params: Mapping[str, Any], user_attrs: dict[str, Any] | None = None
) -> FrozenTrial:
    """What ``study.enqueue_trial`` makes."""
    fixed = {FIXED_PARAMS: dict(params)}
    return create_trial(state=TrialState.WAITING, system_attrs=fixed, user_attrs=user_attrs)


def enqueue(locator: StudyLocator, trials: Sequence[FrozenTrial]) -> tuple[list[int], str | None]:
    """Returns their numbers, and a note if the budget has no room for them."""
    key = locator.key

    def add(session: Session) -> tuple[list[int], str | None]:
        budget = read_budget(session, key, lock=True).trials
        numbers = [insert_trial(session, key.study_id, trial)[1] for trial in trials]
        counts = count_trials(session, key.study_id)
        needed = counts.done + counts.running + counts.waiting
        if budget is None or needed <= budget:
            return numbers, None
        return numbers, f"The budget is --trials {budget}. To run them all, use --trials {needed}."

    return locator.write(add)
