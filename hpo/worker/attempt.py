"""One attempt at one trial: its folder, log and seed, the call of the objective, and its ending."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from ...observers.tensorboard.hparams import record_trial
from ...storage import attrs
from ...storage.attrs import Outcome
from ...storage.files import trial_folders
from ...storage.files.artifacts import link_artifact
from ...storage.optuna_private import is_stopped
from ...storage.rows.trial_writes import Changes
from ...storage.snapshots import LiveProgress
from ...storage.sql.encoding import store_json
from ...storage.worker.worker_storage import WorkerStorage
from ...storage.worker.write_buffer import WriteBuffer
from ...trials.context import Interrupted, TrialContext, running
from ...trials.error_kinds import corrupts_cuda_context
from ...trials.seeding import seed_trial, trial_seed
from ..ipc.messages import DatabaseWait, EpochsDone, Returned, Started, TrialError
from ..script.fixed_params import type_queued_values
from ..script.loader import user_traceback
from ..script.spec import ObjectiveSpec
from ..study.join import JoinedStudy
from ..study.run_options import RunOptions
from . import output
from .outcome import BadResult, best_finite, checked_values, classify, one_line
from .plain_progress import PlainProgress
from .sampling_lock import SamplingLock
from .supervisor_connection import SupervisorConnection

logger = logging.getLogger(__name__)


class TrialFailed(Exception):
    """Tells Optuna to fail the trial. It holds no traceback, which would keep tensors alive."""


class Attempt:
    """Optuna calls it as the objective, and the storage tells it what the trial does."""

    def __init__(
        self,
        supervisor: SupervisorConnection,
        storage: WorkerStorage,
        buffer: WriteBuffer,
        *,
        spec: ObjectiveSpec,
        options: RunOptions,
        study: JoinedStudy,
    ) -> None:
        self.error_report: TrialError | None = None
        self.needs_new_process = False
        """Whether this process is unfit for another trial."""
        self.asked_to_stop = False
        """Whether the objective called ``study.stop()``."""
        self._supervisor, self._storage, self._buffer = supervisor, storage, buffer
        self._spec, self._options, self._study = spec, options, study
        self._folder = trial_folders.trial_folder(
            options.root / study.settings.folder, buffer.lease.number
        )
        self._context: TrialContext | None = None
        self._sampling_lock: SamplingLock | None = None
        self._progress = PlainProgress(())
        self._cleanup = ExitStack()
        self._began = time.monotonic()
        self._published = 0.0
        self._in_objective = self._was_interrupted = self._csv_linked = False

    def __enter__(self) -> Attempt:
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def __call__(self, trial: optuna.Trial) -> list[float]:
        try:
            values = self._values(trial)
        except optuna.TrialPruned as pruned:
            self._end_pruned(pruned)
            raise
        except (Interrupted, trial_folders.Superseded):
            raise Interrupted from None
        except BaseException as error:
            self._end_failed(error)
        else:
            noted = self._noted(attrs.OUTCOME)
            ended_early = noted in (Outcome.PLATEAU, Outcome.DIVERGED)
            self._end(noted if ended_early else Outcome.FINISHED, values)
            return values
        raise TrialFailed

    def check(self) -> None:
        if self._in_objective and self._must_leave():
            self._was_interrupted = True
            raise Interrupted

    def waited(self, seconds: float) -> None:
        self._supervisor.send(DatabaseWait(seconds), droppable=True)

    def suggested(self, trial: FrozenTrial) -> None:
        output.note(output.parameter_line(*next(reversed(trial.params.items()))))
        if self._sampling_lock:
            self._sampling_lock.suggested(trial)

    def reported(self, trial: FrozenTrial) -> None:
        if self._context is None or self._context.calls:
            return
        done, now = len(trial.intermediate_values), time.monotonic()
        activity = self._progress.activity(trial, now - self._began)
        self._count_epochs(done)
        if done < 100 or now - self._published > 0.25:
            self._published = now
            self._supervisor.send(activity, droppable=True)
            self._note({attrs.EPOCH: done, attrs.ETA_SECONDS: _rounded(activity.eta_seconds)})

    def fail_outside_objective(self, error: Exception) -> None:
        """The sampler raised, or the database refused the result."""
        with suppress(Interrupted):
            self._end_failed(error)
            self._storage.set_trial_state_values(self._buffer.lease.trial_id, TrialState.FAIL)

    def _values(self, trial: optuna.Trial) -> list[float]:
        context = self._context = self._prepare(trial)
        self._in_objective = True
        try:
            with running(context):
                self.check()
                result = self._spec.objective(trial)
        finally:
            self._in_objective = False
            self.asked_to_stop = is_stopped(trial.study)
            self._supervisor.send(Returned(log_offset=output.offset()))
        if self._was_interrupted:  # The objective caught it, and what it returned means nothing.
            raise Interrupted
        values = checked_values(result, len(self._study.directions))
        if any(map(math.isnan, values)):
            self._note({attrs.OUTCOME: Outcome.DIVERGED})
            curve = list(self._buffer.trial.intermediate_values.values())
            best = None if context.calls else best_finite(curve, self._study.directions[0])
            if best is None:
                raise optuna.TrialPruned("The objective returned NaN.")
            return [best]
        return values

    def _prepare(self, trial: optuna.Trial) -> TrialContext:
        lease, root, directions = self._buffer.lease, self._options.root, self._study.directions
        seed = trial_seed(self._study.settings.seed, lease.number)
        self._note(
            {
                attrs.WORKER: lease.worker,
                attrs.SEED: seed,
                attrs.DIR: self._folder.relative_to(root).as_posix(),
                attrs.DIRECTION: directions[0] if len(directions) == 1 else None,
            }
        )
        log = self._folder / trial_folders.LOG
        try:
            attempt_folder = trial_folders.begin_attempt(self._folder, lease.attempt)
            heading = output.heading(lease, seed, trial.params, self._options)
            self._cleanup.enter_context(output.captured(log, heading))
        except OSError:
            self._supervisor.send(Started(lease=lease, log=None, log_offset=0))
            raise
        self._supervisor.send(Started(lease=lease, log=log, log_offset=output.offset()))
        self._attach(trial_folders.LOG)
        self._progress = PlainProgress(self._storage.known_trials(TrialState.COMPLETE)[-20:])
        self._supervisor.send(self._progress.activity(self._buffer.trial, 0.0), droppable=True)
        if self._buffer.sampling:
            others = [t for t in self._storage.known_trials() if t.number != lease.number]
            self._sampling_lock = SamplingLock(
                trial.study.sampler, others, self._release_sampling_lock
            )
            self._sampling_lock.suggested(self._buffer.trial)
        type_queued_values(trial)
        seed_trial(seed)
        return TrialContext(
            number=lease.number,
            worker=lease.worker,
            root=root,
            folder=self._folder,
            attempt_folder=attempt_folder,
            switched_off=self._options.switched_off,
            check=self.check,
            publish=self._publish,
            count_epochs=self._count_epochs,
        )

    def _must_leave(self) -> bool:
        supervisor, buffer = self._supervisor, self._buffer
        revoked = supervisor.revoked is not None and supervisor.revoked == buffer.lease
        return supervisor.interrupted or buffer.lost or revoked

    def _publish(self, activity: LiveProgress) -> None:
        self._supervisor.send(activity, droppable=True)

    def _release_sampling_lock(self) -> None:
        self._storage.release_sampling_lock(self._buffer)

    def _count_epochs(self, epochs: int) -> None:
        self._buffer.epochs = epochs
        self._supervisor.send(EpochsDone(epochs), droppable=True)
        if self._sampling_lock:
            self._sampling_lock.end()
        if self._context and self._context.calls:
            self._attach_csv()

    def _end_pruned(self, pruned: optuna.TrialPruned) -> None:
        if self._was_interrupted or pruned.__context__ is not None:
            # An objective may turn any exception into this one.
            self._leave_if_interrupted(pruned.__context__)
        reason = one_line(str(pruned))
        diverged = self._noted(attrs.OUTCOME) == Outcome.DIVERGED
        if not self._noted(attrs.REASON):
            self._note({attrs.REASON: reason or "The objective raised TrialPruned."})
        self._end(Outcome.DIVERGED if diverged else Outcome.PRUNED, None)

    def _leave_if_interrupted(self, error: BaseException | None) -> None:
        if "DataLoader worker" in str(error):
            self._supervisor.pause(
                1.0
            )  # A signal to all of a job's processes may reach them first.
        if self._was_interrupted or self._must_leave():
            raise Interrupted from None

    def _end_failed(self, error: BaseException) -> None:
        self._leave_if_interrupted(error)
        outcome, reason = classify(error)
        shown = "" if isinstance(error, BadResult) else user_traceback(error)
        expected = isinstance(error, self._spec.catch)
        self.error_report = TrialError(reason=reason, traceback=shown, expected=expected)
        self.needs_new_process = outcome is Outcome.OOM or corrupts_cuda_context(error)
        output.note(shown or reason)
        self._note({attrs.ERROR: reason})
        self._end(outcome, None)

    def _end(self, outcome: str, values: list[float] | None) -> None:
        context, trial = self._context, self._buffer.trial
        seconds = time.monotonic() - self._began + (context.seconds_before if context else 0.0)
        eta = None if self._noted(attrs.ETA_SECONDS) is None else 0.0
        self._note(
            {attrs.OUTCOME: outcome, attrs.SECONDS: round(seconds, 3), attrs.ETA_SECONDS: eta}
        )
        if context is None:
            return
        if context.calls:
            self._attach_csv()
        elif curve := trial.intermediate_values:
            best = best_finite(list(curve.values()), self._study.directions[0])
            best_epoch = None if best is None else list(curve.values()).index(best) + 1
            self._note({attrs.EPOCH: len(curve), attrs.BEST_EPOCH: best_epoch})
        if "tensorboard" in self._options.switched_off or not context.attempt_folder.is_dir():
            return
        try:
            record_trial(
                self._folder,
                params=trial.params,
                value=values[0] if values and len(values) == 1 else values,
                failed=self.error_report is not None,
                curve=None if context.calls else trial.intermediate_values,
            )
        except Exception as error:
            logger.warning("This trial has no row in TensorBoard: %r", error)

    def _attach_csv(self) -> None:
        if not self._csv_linked and (self._folder / trial_folders.EPOCH_CSV).exists():
            self._csv_linked = True
            self._attach(trial_folders.EPOCH_CSV)

    def _attach(self, name: str) -> None:
        described = link_artifact(self._options.root, self._folder / name)
        self._buffer.add(Changes(system_attrs={k: store_json(v) for k, v in described.items()}))

    def _note(self, noted: Mapping[str, Any]) -> None:
        known = {key: store_json(value) for key, value in noted.items() if value is not None}
        self._buffer.add(Changes(user_attrs=known))

    def _noted(self, key: str) -> Any:
        return self._buffer.trial.user_attrs.get(key)


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 1)
