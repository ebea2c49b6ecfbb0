"""Putting trials in a study's queue: for ``enqueue``, ``--baseline`` and ``--from``."""

from collections.abc import Mapping, Sequence
from typing import Any

from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState, create_trial

from ...storage import attrs
from ...storage.optuna_private import FIXED_PARAMS, is_feasible
from ...storage.overview import count_trials, rank
from ...storage.rows import study_rows
from ...storage.rows.trial_rows import insert_trial, read_study, read_trials
from ...storage.sql.connection import Session
from ...trials.parsing import MARKS
from ..errors import UsageError
from ..policy.history import EARLIER_SETTINGS
from .config import RunnerConfig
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
    """All or none. Returns their numbers, and a note if the budget has no room for them."""
    key = locator.key

    def add(session: Session) -> tuple[list[int], str | None]:
        budget = study_rows.read_budget(session, key, lock=True).trials
        numbers = [insert_trial(session, key.study_id, trial)[1] for trial in trials]
        counts = count_trials(session, key.study_id)
        needed = counts.done + counts.running + counts.waiting
        if budget is None or needed <= budget:
            return numbers, None
        return numbers, f"The budget is --trials {budget}. To run them all, use --trials {needed}."

    return locator.write(add)


def baseline_of(options: RunnerConfig) -> dict[str, Any]:
    """The values get their types when the objective asks for them."""
    try:
        return parse_words(options.baseline, KnownParams(()))
    except UsageError as error:
        cause = str(error).replace(" A file needs --from.", "").partition(" For several trials")[0]
        raise UsageError(f"--baseline {cause}") from None


def find_earlier(session: Session, name: str, own_name: str) -> int:
    found = study_rows.find(session, name)
    if name == own_name:
        raise UsageError(f"--from {name!r} names this very study. Name the new one with --study.")
    if found is None:
        raise no_earlier_study(name)
    return found


def no_earlier_study(name: str) -> UsageError:
    return UsageError(
        f"--from {name!r} names no study in this database. `trialyard list` shows those there are."
    )


def queue_baseline(session: Session, study_id: int, params: dict[str, Any]) -> None:
    for trial in read_study(session, study_id, curves=False):
        is_same = trial.system_attrs.get(FIXED_PARAMS) == params
        if is_same and trial.user_attrs.get(attrs.BASELINE) and trial.state is not TrialState.FAIL:
            return
    trial = waiting_trial(params, {attrs.BASELINE: True, attrs.NO_PRUNE: True})
    insert_trial(session, study_id, trial)


def start_from(session: Session, study_id: int, own_name: str, name: str) -> list[str]:
    """Queue the earlier study's best settings. Returns notes for the user."""
    if study_rows.system_attrs.get(session, study_id).get(attrs.FROM) == name:
        return []
    own = read_study(session, study_id, curves=False)
    known = [trial.system_attrs.get(FIXED_PARAMS) for trial in own]
    queued: list[dict[str, Any]] = []
    for earlier in _best_first(session, find_earlier(session, name, own_name)):
        if earlier.params not in queued and len(queued) < EARLIER_SETTINGS:
            queued.append(earlier.params)
            trial = waiting_trial(earlier.params, {attrs.FROM_TRIAL: earlier.number})
            if earlier.params not in known:
                insert_trial(session, study_id, trial)
    if not queued:
        return [f"Study {name!r} has no complete trial, so none of its settings is queued."]
    study_rows.system_attrs.set(session, study_id, attrs.FROM, name)
    return [f"Starting from study {name!r}: its best {len(queued)} settings come first."]


def _best_first(session: Session, study_id: int) -> list[FrozenTrial]:
    """A pruner leaves few complete. So a pruned one counts by its last report, if that compares."""
    ranking = rank(session, study_id)
    ids = [*ranking.best, *ranking.others][: 10 * EARLIER_SETTINGS]
    complete = read_trials(session, ids, curves=False)
    noted = complete[0].user_attrs if complete else {}
    if not complete or attrs.FOLDS in noted or complete[0].values != [noted.get(attrs.BEST)]:
        return complete
    pruned = [
        trial
        for trial in read_study(session, study_id, curves=False)
        if trial.state is TrialState.PRUNED and trial.values and is_feasible(trial)
        if trial.user_attrs.get(attrs.OUTCOME) == attrs.Outcome.PRUNED
    ]
    maximize = study_rows.directions_of(session, study_id) == [StudyDirection.MAXIMIZE]
    return [complete[0], *sorted(complete[1:] + pruned, key=lambda t: t.values, reverse=maximize)]
