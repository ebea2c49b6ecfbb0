"""Creating a study, or joining it, in one transaction: a refusal leaves nothing behind."""

from __future__ import annotations

import itertools
import os
import secrets
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from shlex import quote
from typing import Any

from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.engine import URL

from ...storage import attrs
from ...storage.optuna_private import FIXED_PARAMS
from ...storage.optuna_storage import TIMEOUT_SECONDS
from ...storage.overview import count_trials
from ...storage.rows import study_rows
from ...storage.rows.study_rows import StudyKey
from ...storage.rows.trial_rows import insert_trial, read_study
from ...storage.snapshots import Budget, Counts
from ...storage.sql.connection import Database, Session
from ...storage.sql.encoding import store_json
from ...storage.sql.schema import open_database
from ...storage.sql.url import sqlite_file
from ...storage.trial_folders import DEPENDENT, study_folder_name
from ..errors import UsageError
from .config import (
    FROM_FACTORY,
    FROM_SCRIPT,
    RunnerConfig,
    ScriptSettings,
    StudyConfig,
    Target,
    as_asked,
)
from .copies import keep_source
from .enqueue import baseline_of, no_earlier_study, queue_baseline, start_from
from .locator import StudyLocator
from .run_record import RecordedCall, RunRecord, locked
from .source import READ_FILES, describe, stored_code, what_changed

_MAY_BE_CURVE = ("curve", FROM_FACTORY, f"{FROM_SCRIPT}:CurvePruner")


class OtherSetUp(Exception):
    """The study's set-up had another seed, so the program must be run again with that."""

    def __init__(self, name: str, stored: StudyConfig) -> None:
        self.seed, self.call = stored.set_up_seed, RecordedCall(study=name, folder=stored.folder)


@dataclass(frozen=True, kw_only=True)
class JoinedStudy:
    key: StudyKey
    directions: tuple[str, ...]
    settings: StudyConfig
    budget: Budget
    joined_at: float
    """By the database's clock."""
    notes: tuple[str, ...]
    counts: Counts = field(default_factory=Counts)
    """Of its trials, as this runner joined it."""
    before: tuple[StudyConfig, Budget] | None = None
    """What it held until then, if a runner had joined it before."""
    code_version: int | None = None
    call: RecordedCall | None = None
    """What the record of the program's run holds of this call."""
    is_over: bool = False
    """Whether the run is resumed, and had already finished this call."""
    confirmed_folder: str | None = None
    """If it holds the runs of ``confirm``: the folder of the study that they confirm."""


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


def check_writable(root: Path) -> None:
    """Without making the folder: the command may still be refused."""
    try:
        tempfile.TemporaryFile(dir=nearest_existing(root)).close()
    except OSError as error:
        raise UsageError(
            f"Cannot write to {root}: {error.strerror}. Choose another folder with --dir."
        ) from None


def storage_url(options: RunnerConfig, script: ScriptSettings) -> URL:
    return StudyLocator(root=options.root, storage=options.storage or script.storage).url


def join(
    options: RunnerConfig, script: ScriptSettings, index: int = 0, seed: int | None = None
) -> tuple[Database, JoinedStudy]:
    """For the program's call with this ``index``. ``seed`` is that of its set-up, if any."""
    name = options.study or script.study or script.default_name or options.target.stem
    check_study_name(name)
    file = sqlite_file(url := storage_url(options, script))
    if file and not file.exists() and not (options.directions or script.directions):
        raise needs_direction(name)
    if file and not file.exists() and options.from_study:
        raise no_earlier_study(options.from_study)
    baseline_of(options)
    database = open_database(url)
    with locked(options.root):
        last = RunRecord.load(options)
        study = database.write(
            lambda session: _Joining(session, options, script, index, last).join(name, seed),
            timeout=TIMEOUT_SECONDS,
        )
        assert study.call
        record = RunRecord.add_call(options, index, study.call, study.settings)
    if script.code and study.code_version:
        folder, command = options.root / study.settings.folder, record.command(options, index)
        with suppress(OSError):  # On a full disk, the first trial says so.
            keep_source(folder, study.code_version, script.code.paths, command)
    return database, study


@dataclass
class _Joining:
    session: Session
    options: RunnerConfig
    script: ScriptSettings
    index: int
    last: RunRecord | None

    def __post_init__(self) -> None:
        options, script, calls = self.options, self.script, self.last.calls if self.last else []
        self._calls, self._earlier = calls, calls[: self.index]
        # The script may skip what it has finished, so a call is not known by its index.
        later = (call for call in calls[self.index :] if script.study or call.place == script.place)
        self._recorded = next(later, None)
        self._ranges = script.code.ranges if script.code else ""
        self._adds_trials = bool(script.repeats and not script.default_name)
        self._trials = script.trials if self._adds_trials else options.trials or script.trials
        self._notes: list[str] = []
        is_named = options.study or script.study or options.storage or script.storage
        self._is_unnamed = script.has_study and not is_named

    def join(self, name: str, seed: int | None) -> JoinedStudy:
        session, options, script = self.session, self.options, self.script
        name = self._own_name(name)
        wanted = [StudyDirection[word.upper()] for word in options.directions or script.directions]
        study_id, created = study_rows.create(session, name, wanted)
        if created and not wanted:
            raise needs_direction(name)
        key = study_rows.register(session, study_id)
        system_attrs = study_rows.system_attrs.get(session, study_id)
        if attrs.CONFIRMATION in system_attrs:
            raise UsageError(
                f"Study {name!r} holds the runs of `trialyard confirm`. Choose another --study."
            )
        stored, folder = StudyConfig.load(system_attrs), study_folder_name(name, key.uuid)
        if stored is None:
            settings = first_settings(options, script, folder)
            settings = replace(settings, set_up_seed=seed or 0, is_unnamed=self._is_unnamed)
        elif seed not in (None, stored.set_up_seed) and not self.index:
            raise OtherSetUp(name, stored)
        else:
            settings = joined_settings(name, stored, options, script)
            if not settings.folder.endswith(key.uuid[:8]):  # It is a copy of another study.
                settings = replace(settings, folder=folder)
        directions = checked_directions(session, key, options, script)
        version = self._store_code(key, system_attrs)
        if options.baseline and not script.repeats:
            queue_baseline(session, study_id, baseline_of(options))
        if options.from_study:
            self._notes += start_from(session, study_id, name, options.from_study)
        if stored is None or stored.fingerprint != settings.fingerprint or script.default_name:
            _apply_script(session, study_id, script, len(directions))
        counts, old_budget = count_trials(session, study_id), study_rows.read_budget(session, key)
        call, budget = self._call(name, settings, counts, old_budget)
        _store(session, study_id, settings, budget)
        if options.pause and system_attrs.get(attrs.NO_PAUSING):
            study_rows.system_attrs.set(session, study_id, attrs.NO_PAUSING, "")
        if budget.trials is not None and counts.done >= budget.trials and not call.is_done:
            self._notes.append(
                "The study has all its trials. For more, raise --trials or choose a --study."
            )
        if script.asked_to_delete and not created:
            self._notes.append(
                f"The script's deletion was passed over, so that study {name!r} goes on. "
                "`trialyard delete` removes it."
            )
        return JoinedStudy(
            key=key,
            directions=directions,
            settings=settings,
            budget=budget,
            joined_at=session.now(),
            notes=tuple(self._notes),
            counts=counts,
            before=(stored, old_budget) if stored else None,
            code_version=version,
            call=call,
            is_over=call.is_done,
        )

    def _own_name(self, name: str) -> str:
        """Each study of a run has a name of its own, and so has each run that nothing names."""
        options, script, recorded = self.options, self.script, self._recorded
        if script.repeats:
            return str(script.study)
        taken = {call.study for call in self._earlier}
        is_prefix = options.study and (script.is_one_of_several or taken) and name != script.study
        if is_prefix and not script.study and self.last:
            if recorded:
                return recorded.study
            numbered = (f"{name}-{number}" for number in itertools.count(len(taken) + 1))
            return next(each for each in numbered if study_rows.find(self.session, each) is None)
        if is_prefix and not (self._has_same_code(name) and not taken):
            name = f"{name}-{script.study or len(taken) + 1}"
        candidates = (name if n == 1 else f"{name}-{n}" for n in itertools.count(1))
        free = (each for each in candidates if study_rows.find(self.session, each) is None)
        if not self._is_unnamed and not self._is_name_reused(name):
            return next(each for each in candidates if each not in taken)
        if not self._is_unnamed:
            own = (c.study for c in self._calls if c.place == script.place and c.study not in taken)
            return next(itertools.chain(own, free))
        if recorded and self.last and self._has_same_code(recorded.study):
            # A script that only failed after its last call is run anew if its ranges have changed.
            is_edited = recorded.ranges != self._ranges and all(c.is_done for c in self.last.calls)
            is_over = self.last.is_finished or is_edited
            is_raised = self._is_raised(recorded.budget)
            if self._may_grow(recorded) if is_raised else not is_over:
                return recorded.study
        elif not self.last and self._is_unfinished_without_record(name):
            return name
        if recorded and not self.index and study_rows.find(self.session, recorded.study):
            changes = self._changes_since(recorded.study)
            self._notes.append(
                "This is a new run. "
                + (f"Changed since the last: {_listed(changes)}. " if changes else "")
                + f"To go on with the last, add --study {quote(recorded.study)}, "
                f"or in Python study={recorded.study!r}."
            )
        return next(free)

    def _is_name_reused(self, name: str) -> bool:
        """Whether a loop gives it to each of its studies in memory. A rerun may skip some."""
        options, script = self.options, self.script
        if script.storage or options.study or script.default_name or not script.is_one_of_several:
            return False
        is_anothers = any(call.study == name and call.place != script.place for call in self._calls)
        return is_anothers or any(call.study == f"{name}-2" for call in self._calls)

    def _may_grow(self, recorded: RecordedCall) -> bool:
        """Not if one of the run's calls has gone on from another's study or variables.

        Nor with other ranges, since an old trial could win from outside them.
        """
        is_continued = any(each.repeats and each.study == recorded.study for each in self._calls)
        saved = (each.variables_file(self.options.root) for each in self._calls)
        has_variables = sum(f.exists() and f.with_name(DEPENDENT).exists() for f in saved) > 1
        return not (is_continued or has_variables) and recorded.ranges == self._ranges

    def _is_raised(self, budget: Sequence[int | None]) -> bool:
        pairs = zip((self._trials, self.options.total_epochs), budget, strict=False)
        return any(new is not None and old is not None and new > old for new, old in pairs)

    def _has_same_code(self, name: str) -> bool:
        return self._changes_since(name) == []

    def _changes_since(self, name: str) -> list[str] | None:
        """``None`` if no runner has made such a study."""
        if (study_id := study_rows.find(self.session, name)) is None:
            return None
        stored = study_rows.system_attrs.get(self.session, study_id)
        return what_changed(stored, self.options, self.script) if attrs.SETTINGS in stored else None

    def _is_unfinished_without_record(self, name: str) -> bool:
        if not (self._has_same_code(name) and (key := study_rows.find_study(self.session, name))):
            return False
        most = max(self._trials or 0, study_rows.read_budget(self.session, key).trials or 0)
        return not most or count_trials(self.session, key.study_id).done < most

    def _store_code(self, key: StudyKey, system_attrs: dict[str, Any]) -> int | None:
        """Returns the number of its version. Raises if the study has results of other code."""
        session, code, old = self.session, self.script.code, stored_code(system_attrs)
        number = int(old["number"]) if old else 1
        if code is None or (self._adds_trials and old):
            return number if old else None
        changes = what_changed(system_attrs, self.options, self.script)
        if changes and count_trials(session, key.study_id).done:
            if not self.options.accept_changes:
                raise UsageError(
                    f"Study {key.name!r} has results of other code. Changed since: "
                    f"{_listed(changes)}. If the values are still comparable, add "
                    "--accept-changes. Otherwise start a study from this one's best settings, with "
                    f"--study NEW --from {quote(key.name)}."
                )
            number += 1
        if changes and (settings := StudyConfig.load(system_attrs)):
            (self.options.root / settings.folder / READ_FILES).unlink(missing_ok=True)
        if changes or not old:
            study_rows.system_attrs.set(session, key.study_id, attrs.CODE, describe(code, number))
        return number

    def _call(
        self, name: str, settings: StudyConfig, counts: Counts, old: Budget
    ) -> tuple[RecordedCall, Budget]:
        """A later call on one study adds its ``n_trials``. Any other figure is a total."""
        options, script = self.options, self.script
        call = RecordedCall(study=name, folder=settings.folder, repeats=script.repeats)
        call.place, call.ranges = script.place, self._ranges
        call.budget = [self._trials, options.total_epochs]
        call.trials_before = counts.done if script.repeats and script.trials else 0
        if any(each.folder == call.folder for each in self._earlier):
            call.first_trial = counts.total - counts.waiting
        if (recorded := self._recorded) and recorded.folder == call.folder and self.last:
            call.trials_before = recorded.trials_before
            call.first_trial = call.first_trial and recorded.first_trial
            is_resumed = not self.last.is_finished and not self._is_raised(recorded.budget)
            call.is_done = recorded.is_done and is_resumed and script.has_study
        if call.is_done:
            return call, old
        if self._adds_trials:
            total = None if script.trials is None else call.trials_before + script.trials
            return call, replace(old, trials=total)
        trials = options.trials if "trials" in settings.flags else script.trials
        return call, Budget(
            trials=self._raised(old.trials, trials, "trials"),
            epochs=self._raised(old.epochs, options.total_epochs, "epochs"),
        )

    def _raised(self, has: int | None, asked: int | None, unit: str) -> int | None:
        """A larger figure raises the budget. A smaller one changes nothing, and a note says so."""
        if has is not None and asked is not None and asked < has:
            note = f"The study's budget stays at {has} {unit}; {asked} does not lower it."
            self._notes.append(note)
            return has
        return has if asked is None else asked


def undo_joining(session: Session, study: JoinedStudy) -> bool:
    """For a refusal that comes late. It does nothing, and says so, if a trial has ended since."""
    study_id = study.key.study_id
    study_rows.read_budget(session, study.key, lock=True)
    is_unchanged = count_trials(session, study_id).done == study.counts.done
    if is_unchanged and study.before:
        settings, budget = study.before
        _store(session, study_id, replace(settings, folder=study.settings.folder), budget)
    return is_unchanged


def _listed(changes: Sequence[str]) -> str:
    return ", ".join(changes[:5]) + (", ..." if len(changes) > 5 else "")


def _store(session: Session, study_id: int, settings: StudyConfig, budget: Budget) -> None:
    study_rows.system_attrs.set(session, study_id, attrs.SETTINGS, settings.stored())
    study_rows.system_attrs.set(session, study_id, attrs.BUDGET, asdict(budget))


def _apply_script(session: Session, study_id: int, script: ScriptSettings, objectives: int) -> None:
    """What the script did to its study before ``optimize``, now done once to the real one."""
    for key, value in script.user_attrs.items():
        study_rows.user_attrs.set(session, study_id, key, value)
    for key, value in script.system_attrs.items():
        if key != attrs.METRIC_NAMES or len(value) == objectives:
            study_rows.system_attrs.set(session, study_id, key, value)
    trials = read_study(session, study_id, curves=False) if script.added_trials else []
    present = set(map(_identity, trials))
    for trial in script.added_trials:
        if _identity(trial) not in present:
            insert_trial(session, study_id, trial)


def _identity(trial: FrozenTrial) -> str:
    queued = trial.state is TrialState.WAITING or FIXED_PARAMS in trial.system_attrs
    params = trial.system_attrs.get(FIXED_PARAMS, trial.params)
    return store_json([queued, sorted(params.items())])


def check_study_name(name: str) -> None:
    is_text = name == name.encode(errors="replace").decode()
    if len(name) > study_rows.MAX_NAME_LENGTH or "\0" in name or not is_text:
        raise UsageError(
            f"A study's name is text of at most {study_rows.MAX_NAME_LENGTH} characters. "
            "Choose another with --study."
        )


def needs_direction(name: str) -> UsageError:
    return UsageError(
        f"Study {name!r} is new, and a direction is never guessed. "
        "Add --direction minimize or --direction maximize."
    )


# The study's settings, and how a command that joins it is reconciled with them.


def first_settings(options: RunnerConfig, script: ScriptSettings, folder: str) -> StudyConfig:
    given = {"direction": options.directions, "sampler": options.sampler, "pruner": options.pruner}
    seed = script.seed if options.seed is None else options.seed
    settings = StudyConfig(
        seed=secrets.randbelow(2**31) if seed is None else seed,
        sampler=_choice(options.sampler, script.sampler) or "curve",
        pruner=_choice(options.pruner, script.pruner) or "curve",
        folder=folder,
        flags=tuple(name for name, value in (given | {"trials": options.trials}).items() if value),
    )
    settings = replace(settings, pause=settings.pruner in _MAY_BE_CURVE)
    return _with_pausing(as_asked(settings, options, script), options)


def joined_settings(
    name: str, stored: StudyConfig, options: RunnerConfig, script: ScriptSettings
) -> StudyConfig:
    """Raises ``UsageError`` if the command, or its script, conflicts with the study."""
    if options.seed not in (None, stored.seed):
        raise _conflict(name, f"has the seed {stored.seed}", f"{options.seed}", "--seed")
    for part in ("sampler", "pruner"):
        has, flag = getattr(stored, part), getattr(options, part)
        wanted = _choice(flag, None if part in stored.flags else getattr(script, part))
        if (has, wanted) == ("curve", f"{FROM_SCRIPT}:Curve{part.title()}"):
            continue  # The script has pickled ours in an earlier run.
        if script.repeats and wanted:  # The script may set another between two of its calls.
            stored = replace(stored, **{part: wanted})  # type: ignore[arg-type]
            continue
        if wanted is None and has == FROM_FACTORY:
            raise UsageError(
                f"Study {name!r} has a {part} of your own, and a database never names code to "
                f"run. Give --{part} FILE:FACTORY again."
            )
        if wanted is None and has.startswith(FROM_SCRIPT) and not script.has_study:
            raise UsageError(
                f"Study {name!r} uses {_describe(part, has)}. "
                "Run that script without :FUNCTION, or choose another --study."
            )
        if wanted not in (None, has):
            source = f"--{part}" if flag else f"the script's {part}"
            raise _conflict(name, f"uses {_describe(part, has)}", _describe(part, wanted), source)
    flags = tuple(sorted({*stored.flags, "trials"})) if options.trials else stored.flags
    return _with_pausing(as_asked(replace(stored, flags=flags), options, script), options)


def _with_pausing(settings: StudyConfig, options: RunnerConfig) -> StudyConfig:
    pause = settings.pause if options.pause is None else options.pause
    if pause and settings.pruner not in _MAY_BE_CURVE:
        raise UsageError(
            f"--pause needs the curve pruner, and this study uses "
            f"{_describe('pruner', settings.pruner)}. Drop --pause, or start a study with "
            "--pruner curve."
        )
    if options.max_paused is not None and not pause:
        raise UsageError("This study pauses no trials. Drop --max-paused, or add --pause.")
    most = settings.max_paused if options.max_paused is None else options.max_paused
    return replace(settings, pause=pause, max_paused=most)


def checked_directions(
    session: Session, key: StudyKey, options: RunnerConfig, script: ScriptSettings
) -> tuple[str, ...]:
    """The study's own. Raises ``UsageError`` if the command, or its script, asks for others."""
    name, stored = key.name, StudyConfig.load(study_rows.system_attrs.get(session, key.study_id))
    has = tuple(d.name.lower() for d in study_rows.directions_of(session, key.study_id))
    is_by_flag = stored and "direction" in stored.flags
    wanted = options.directions or (() if is_by_flag else script.directions)
    if wanted and wanted != has:
        source = "--direction" if options.directions else "the script's direction"
        raise _conflict(name, f"has the direction {', '.join(has)}", ", ".join(wanted), source)
    return has


def _choice(flag: str | Target | None, script_class: str | None) -> str | None:
    if flag is not None:
        return FROM_FACTORY if isinstance(flag, Target) else flag
    return f"{FROM_SCRIPT}:{script_class}" if script_class else None


def _describe(part: str, choice: str) -> str:
    if choice.startswith(FROM_SCRIPT):
        return f"its script's {choice.partition(':')[2]}"
    return f"a {part} from FILE:FACTORY" if choice == FROM_FACTORY else f"the {part} {choice!r}"


def _conflict(name: str, has: str, wanted: str | None, source: str) -> UsageError:
    remedy = "Drop" if source.startswith("--") else "Restore"
    return UsageError(
        f"Study {name!r} {has}, but this command asks for {wanted}. "
        f"{remedy} {source} to join it, or choose another --study."
    )
