"""One attempt at one trial: its folder, log and seed beforehand, and its records afterwards."""

from __future__ import annotations

import logging
import math
import sys
import time
import warnings
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from optuna.trial import TrialState

from ...observers.tensorboard import record_trial
from ...storage import attrs, trial_folders
from ...storage.optuna_private import (
    FIXED_PARAMS,
    begin_trial,
    default_log_handler,
    is_stopped,
    latest,
)
from ...storage.write_buffer import WriteBuffer
from ...trials.context import SIGNAL_DELAY_SECONDS, Interrupted, TrialInfo
from ...trials.introspection import is_plain
from ...trials.result import (
    BadResult,
    Refusal,
    RunResult,
    corrupts_cuda_context,
    is_pruning,
    result_after,
)
from ...trials.seeding import trial_seed
from ..errors import ScriptError, user_traceback
from ..ranks.leader import RankFailure
from . import output
from .context import WorkerContext, as_changes
from .messages import Notice, Returned, Started, TrialError
from .observed_trial import WorkerTrial
from .run_trial import run_trial

if TYPE_CHECKING:
    from .worker import Worker

logger = logging.getLogger(__name__)


class Attempt:
    def __init__(self, worker: Worker, buffer: WriteBuffer) -> None:
        self._worker, self._buffer = worker, buffer
        self.folder = trial_folders.trial_folder(worker.folder, buffer.lease.number)
        self.seed = self._seed()
        self.error: TrialError | None = None
        self.escaping: BaseException | None = None
        """The objective's exception, if the script catches it around ``optimize``."""
        self.refusal: str | None = None
        self.needs_new_process = False
        self.asked_to_stop = False
        """Whether the objective called ``study.stop()``."""
        self._context: WorkerContext | None = None
        self._trial: WorkerTrial | None = None
        self._began = time.monotonic()

    def run(self, cleanup: ExitStack) -> RunResult:
        """Raises ``Interrupted`` if the trial has not ended. ``cleanup`` will close its log."""
        worker, buffer = self._worker, self._buffer
        try:
            context = self._context = WorkerContext(self._prepare(cleanup), worker, buffer)
            begin_trial(worker.study)
            self._trial = WorkerTrial(worker.study, buffer.lease.trial_id, worker.leader, context)
        except trial_folders.Superseded:
            raise Interrupted from None
        except Exception as error:  # The disk is full, say, or the sampler has raised.
            return self._after_error(result_after(None, error), error)
        try:
            with worker.supervisor.in_objective(buffer):
                context.check()
                result, raised = run_trial(worker.spec.objective, self._trial, context)
        finally:
            self.asked_to_stop, self.refusal = is_stopped(worker.study), context.refusal
            worker.supervisor.send(Returned(log_offset=output.offset()))
            if context.pause_cost:
                self._leave_paused(context)
        if buffer.abandoned:  # If the objective caught that, its result means nothing.
            raise Interrupted
        was_paused = attrs.PAUSED_AT in buffer.trial.system_attrs
        if was_paused and not context.runs and result.outcome is not attrs.Outcome.OOM:
            worker.pausing.stop(f"trial {buffer.lease.number} ended as its set-up ran again")
        if result.values is None and worker.joined.settings.keep_best == "all":
            with suppress(OSError):  # Otherwise a pruned trial's weights are not kept.
                for write in context.unwritten:
                    write()
        return self._after_error(result, raised) if raised else self._check_baseline(result)

    def store_attributes(self) -> None:
        """As they are now. In a study in memory, Optuna keeps the very objects."""
        if self._trial and self._worker.spec.is_in_memory:
            for key, value in attrs.users_own(latest(self._trial).user_attrs).items():
                if not is_plain(value):
                    self._trial.stock.set_user_attr(key, value)

    def finish(self, result: RunResult) -> None:
        """Tell the study."""
        self._record(result)
        state = TrialState.PRUNED if result.values is None else TrialState.COMPLETE
        state = TrialState.FAIL if result.failed else state
        try:
            if self._trial is None:
                self._worker.storage.set_trial_state_values(self._buffer.lease.trial_id, state)
            else:
                self._worker.study.tell(self._trial, result.values, state)
        except Exception as error:
            if self._buffer.ended or self._trial is None:
                what = "The sampler, or the database, failed after a trial"
                raise ScriptError(f"{what}.\n{user_traceback(error)}") from None
            self._trial = None  # The database has refused the result.
            self.finish(self._after_error(result_after(None, error), error))
        else:
            self._log_as_optuna_does(result)

    def _seed(self) -> int:
        trial = self._buffer.trial
        if attrs.CONFIRMS in trial.user_attrs:
            return int(trial.user_attrs[attrs.SEED])
        inherited = trial.system_attrs.get(attrs.RESUMES, {}).get("seed")
        own = trial_seed(self._worker.joined.settings.seed, trial.number)
        return own if inherited is None else int(inherited)

    def _prepare(self, cleanup: ExitStack) -> TrialInfo:
        worker, lease, trial = self._worker, self._buffer.lease, self._buffer.trial
        root, directions, source = worker.options.root, worker.joined.directions, None
        if resumes := trial.system_attrs.get(attrs.RESUMES):
            source = trial_folders.trial_folder(worker.folder, resumes["number"])
        noted = {
            attrs.WORKER: lease.worker,
            attrs.SEED: self.seed,
            attrs.DIR: self.folder.relative_to(root).as_posix(),
        }
        # A resumed trial's run may have given its curve another sense than the study's.
        if len(directions) == 1 and attrs.DIRECTION not in trial.user_attrs:
            noted[attrs.DIRECTION] = directions[0]
        self._buffer.add(as_changes(noted, {attrs.CODE_VERSION: worker.joined.code_version}))
        if lease.attempt > 1:  # Its set-up sets them again.
            warnings.filterwarnings("ignore", "The constraint value is ignored")
        log = self.folder / trial_folders.LOG
        try:
            attempt_folder = trial_folders.begin_attempt(self.folder, lease.attempt, source=source)
            heading = output.heading(lease, self.seed, trial.params, worker.options)
            cleanup.enter_context(output.captured(log, heading))
        except OSError:
            worker.supervisor.send(Started(lease=lease, log=None, log_offset=0))
            raise
        worker.supervisor.send(Started(lease=lease, log=log, log_offset=output.offset()))
        return TrialInfo(
            number=lease.number,
            worker=lease.worker,
            seed=self.seed,
            secret=worker.joined.settings.secret.encode(),
            root=root,
            folder=self.folder,
            attempt_folder=attempt_folder,
            resumes_from=source,
            switched_off=worker.options.switched_off,
            has_crashed=lease.crashes > 0,
        )

    def _after_error(self, result: RunResult, error: BaseException) -> RunResult:
        supervisor, spec = self._worker.supervisor, self._worker.spec
        # An objective may turn any exception into TrialPruned.
        cause = error.__context__ if is_pruning(error) else error
        if "DataLoader worker" in str(cause):
            supervisor.sleep(SIGNAL_DELAY_SECONDS)
        if self._buffer.abandoned or (cause and supervisor.should_interrupt(self._buffer)):
            raise Interrupted from None
        if isinstance(cause, Refusal):
            result, error = result_after(None, cause), cause
        if isinstance(error, RankFailure):
            if (ending := error.ended.ending) is None:
                supervisor.await_kill()
            if ending.failed:
                self.error = TrialError(reason=str(ending.reason), traceback=error.ended.traceback)
            return ending
        self.needs_new_process = result.outcome is attrs.Outcome.OOM or corrupts_cuda_context(error)
        if result.failed:
            shown = "" if isinstance(error, BadResult) else user_traceback(error)
            output.note(shown or str(result.reason))
            expected = isinstance(error, spec.catch) and not isinstance(error, Refusal)
            if isinstance(error, Refusal):
                self.refusal = (
                    f"Every trial would fail as this one has, so none is started. {error}"
                )
            elif isinstance(error, spec.escaping) and not expected:
                self.escaping = error
                return result
            self.error = TrialError(reason=str(result.reason), traceback=shown, expected=expected)
        return result

    def _check_baseline(self, result: RunResult) -> RunResult:
        trial = self._buffer.trial
        if not trial.user_attrs.get(attrs.BASELINE):
            return result
        given = trial.system_attrs.get(FIXED_PARAMS, {}).keys()
        unknown, lacking = (
            ", ".join(map(repr, sorted(names)))
            for names in (given - trial.params.keys(), trial.params.keys() - given)
        )
        if unknown and (lacking or not given & trial.params.keys()):
            known = ", ".join(map(repr, trial.params)) or "none"
            reason = f"--baseline names {unknown}, and the objective's parameters are {known}."
            self.refusal = f"{reason} Correct the name."
            return RunResult(attrs.Outcome.ERROR, reason)
        if lacking:
            self._worker.supervisor.send(
                Notice(f"The sampler chose what --baseline lacks: {lacking}.")
            )
        return result

    def _leave_paused(self, context: WorkerContext) -> None:
        epoch, reason = context.runs[-1].done, context.pause_reason
        output.note(f"# Paused after epoch {epoch}" + (f": {reason}" if reason else "."))
        noted = {attrs.OUTCOME: attrs.Outcome.PAUSED, attrs.REASON: reason}
        self._buffer.pause = as_changes(
            noted | {attrs.SECONDS: self._seconds()},
            {
                attrs.PAUSED_AT: epoch,
                attrs.PAUSE_COST: context.pause_cost,
                attrs.ATTEMPTS: self._attempts(),
            },
        )

    def _seconds(self) -> float:
        before = sum(run.seconds_before for run in self._context.runs) if self._context else 0.0
        return round(time.monotonic() - self._began + before, 3)

    def _attempts(self) -> list[list[float]]:
        """When each attempt began and ended, in seconds since the first began."""
        trial, length = self._buffer.trial, time.monotonic() - self._began
        end = time.time() - trial.datetime_start.timestamp() if trial.datetime_start else length
        this = [self._buffer.lease.worker, round(max(end - length, 0), 3), round(end, 3)]
        return [*trial.system_attrs.get(attrs.ATTEMPTS, ()), this]

    def _record(self, result: RunResult) -> None:
        context, trial, worker = self._context, self._buffer.trial, self._worker
        reason = result.reason if result.failed or attrs.REASON not in trial.user_attrs else None
        noted: dict[str, Any] = {
            attrs.OUTCOME: result.outcome,
            attrs.ERROR if result.failed else attrs.REASON: reason,  # The pruner's own stays.
            attrs.SECONDS: self._seconds(),
            attrs.ETA_SECONDS: 0.0 if attrs.ETA_SECONDS in trial.user_attrs else None,
        }
        system: dict[str, Any] = {}
        if self._buffer.lease.attempt > 1:
            system[attrs.ATTEMPTS] = self._attempts()
        if attrs.CONFIRMS in trial.user_attrs:
            torch_seed = getattr(sys.modules.get("torch"), "initial_seed", lambda: None)()
            system[attrs.CONFIRM_RUN] = {"torch_seed": torch_seed}
        self._buffer.add(as_changes(noted | (self._epochs(context) if context else {}), system))
        is_off = "tensorboard" in worker.options.switched_off
        if is_off or not (context and context.info.attempt_folder.is_dir()):
            return
        try:
            record_trial(
                self.folder,
                params=trial.params,
                distributions=trial.distributions,
                value=result.values,
                failed=result.failed,
                curve=None if context.runs else trial.intermediate_values,
            )
        except Exception as error:
            logger.warning("This trial has no row in TensorBoard: %r", error)

    def _epochs(self, context: WorkerContext) -> dict[str, Any]:
        """A tracker stores those of a trial's first run. These are for any other kind of trial."""
        if len(trained := [run for run in context.runs if run.done]) > 1:
            planned = (run.done if run.exited_early else run.epochs for run in trained)
            return {attrs.TOTAL_EPOCH: context.epochs_done, attrs.TOTAL_EPOCHS: sum(planned)}
        if context.runs:
            return {}
        context.reports.resume(math.inf)
        state = context.reports.state
        best = {attrs.BEST: state.stopping.best, attrs.BEST_EPOCH: state.stopping.best_epoch}
        return {attrs.EPOCH: state.done or None, **best}

    def _log_as_optuna_does(self, result: RunResult) -> None:
        """Only to the script's own handlers, since the supervisor shows each trial's end."""
        trial, own = self._buffer.trial, logging.getLogger("optuna")
        handlers = [*own.handlers, *(logging.root.handlers if own.propagate else ())]
        handlers = [handler for handler in handlers if handler is not default_log_handler()]
        if not (handlers and own.isEnabledFor(logging.INFO) and self._buffer.ended):
            return
        text = f"Trial {trial.number} {'failed' if result.failed else 'pruned'}. {result.reason}"
        if values := result.values:
            what = f"value: {values[0]}" if len(values) == 1 else f"values: {values}"
            text = f"Trial {trial.number} finished with {what} and parameters: {trial.params}."
        level = logging.WARNING if result.failed else logging.INFO
        record = own.makeRecord("optuna.study.study", level, __file__, 0, text, (), None)
        for handler in handlers:
            if level >= handler.level:
                handler.handle(record)
