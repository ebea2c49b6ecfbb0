"""One attempt at one trial: its folder, log and seed, the call of the objective, and its ending."""

from __future__ import annotations

import logging
import math
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from statistics import median
from typing import Any, cast

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import TrialState

from ...observers.tensorboard import record_trial
from ...storage import attrs, trial_folders
from ...storage.optuna_private import FIXED_PARAMS, is_stopped
from ...storage.overview import trial_status
from ...storage.rows.trial_rows import Changes
from ...storage.sql.encoding import store_json
from ...storage.worker_storage import WorkerStorage
from ...storage.write_buffer import WriteBuffer
from ...trials.command.failures import EveryTrialWouldFail
from ...trials.context import Interrupted, TrialInfo, running
from ...trials.early_stopping import Direction
from ...trials.loader_workers import SIGNAL_DELAY_SECONDS
from ...trials.result import (
    BadResult,
    RunResult,
    checked_values,
    corrupts_cuda_context,
    is_pruning,
    result_after,
    result_with,
)
from ...trials.seeding import seed_trial, trial_seed
from ..gpus import GpuCheck
from ..pausing import Pausing
from ..policy.pruner import CurvePruner
from ..ranks.leader import Leader, RankFailure
from ..ranks.leader_events import LeaderEvents
from ..ranks.marked_output import marked_as_rank_0
from ..script.fixed_params import type_queued_values
from ..script.loader import user_traceback
from ..script.spec import ObjectiveSpec
from ..study.compatibility import changed_space_refusal
from ..study.config import RunnerConfig
from ..study.join import JoinedStudy
from . import output
from .epoch_totals import epoch_totals
from .hard_exit import await_kill
from .host import WorkerHost
from .messages import Notice, Returned, Started, TrialError
from .observed_trial import observe_trial
from .plain_reports import PlainReports
from .sampling_lock import SamplingLock
from .supervisor_connection import SupervisorConnection

_CANNOT_PAUSE = (
    "Warning: --pause has no effect on trials of this kind, which are pruned or kept as without "
    "it. A trial can pause if it uses fit, fit_lightning, fit_transformers, or observe with an "
    "optimizer in checkpoint=, in a study of one objective with the curve pruner, no callbacks "
    "and another sampler than brute force."
)
_COULD_PAUSE = (
    "Tip: with --pause, trials such as these are paused in place of being pruned, and go on if "
    "they come to look hopeful. That usually finds as good a model in fewer epochs."
)

logger = logging.getLogger(__name__)


class TrialFailed(Exception):
    """Tells Optuna to fail the trial. It holds no traceback, which would keep tensors alive."""


class Attempt(LeaderEvents):
    """Optuna calls it as the objective."""

    def __init__(
        self,
        supervisor: SupervisorConnection,
        storage: WorkerStorage,
        buffer: WriteBuffer,
        spec: ObjectiveSpec,
        options: RunnerConfig,
        study: JoinedStudy,
        pausing: Pausing,
        leader: Leader | None,
        gpu_check: GpuCheck,
    ) -> None:
        super().__init__(leader)
        self._pausing, self._gpu_check = pausing, gpu_check
        self.error: TrialError | None = None
        self.refusal: str | None = None
        self.needs_new_process = False
        self.asked_to_stop = False
        """Whether the objective called ``study.stop()``."""
        self._supervisor, self._storage, self._buffer = supervisor, storage, buffer
        self._spec, self._options, self._study = spec, options, study
        study_folder = options.root / study.settings.folder
        self._folder = trial_folders.trial_folder(study_folder, buffer.lease.number)
        self._host: WorkerHost | None = None
        self._sampling_lock: SamplingLock | None = None
        self._cleanup = ExitStack()
        self._began = time.monotonic()
        self._could_pause = False

    def close(self) -> None:
        self._cleanup.close()
        self._host = None

    def __call__(self, trial: optuna.Trial) -> list[float]:
        try:
            ending = self._run_objective(trial)
        except (Interrupted, trial_folders.Superseded):
            raise Interrupted from None
        except BaseException as error:
            ending = self._ending_after(error)
        self._end(ending)
        if ending.failed:
            raise TrialFailed(ending.reason)
        if ending.values is None:
            raise optuna.TrialPruned(ending.reason)
        return ending.values

    def fail_outside_objective(self, error: Exception) -> None:
        """The sampler raised, or the database refused the result."""
        with suppress(Interrupted):
            self._end(self._ending_after(error))
            self._storage.set_trial_state_values(self._buffer.lease.trial_id, TrialState.FAIL)

    def check(self) -> None:
        # Within a run the tracker asks for itself, at moments when it can save first.
        host = self._host
        if (
            host
            and self._buffer.in_objective
            and not any(run.is_open for run in host.runs)
            and host.should_interrupt()
        ):
            raise Interrupted

    def on_suggest(self, name: str, value: Any) -> None:
        super().on_suggest(name, value)
        output.note(output.parameter_line(name, value))
        if self._sampling_lock:
            self._sampling_lock.suggested(self._buffer.trial)

    def on_suggest_error(self, name: str, distribution: BaseDistribution) -> None:
        key, older = self._study.key, self._study.counts.total
        trials = self._storage.get_all_trials(key.study_id, deepcopy=False)
        earlier = (trial for trial in trials if trial.number < older)
        if refusal := changed_space_refusal(key.name, name, distribution, earlier):
            self.refusal, self._buffer.abandoned = refusal, True
            raise Interrupted

    def resume_reports(self, step: float) -> dict[int, float]:
        """An objective that first reports at this step has resumed from a checkpoint of its own."""
        if (host := self._host) is None or host.runs or host.reports.state.done:
            return {}
        kept = {at: value for at, value in self._buffer.earlier_reports.items() if at < step}
        host.reports.restore(kept.values())
        return kept

    def on_report(self, value: float) -> None:
        if (host := self._host) is None or host.runs:
            return
        progress = host.reports.report(value)
        host.on_progress()
        if progress:
            host.publish(progress)
            eta = None if progress.eta_seconds is None else round(progress.eta_seconds, 1)
            self._note({attrs.EPOCH: host.epochs_done, attrs.ETA_SECONDS: eta})

    def _run_objective(self, trial: optuna.Trial) -> RunResult:
        host = self._host = self._prepare(trial)
        self._buffer.in_objective = True
        try:
            with running(host):
                self.check()
                result = self._call_objective(trial, host)
        finally:
            self._buffer.in_objective = False
            self.asked_to_stop = is_stopped(trial.study)
            self._supervisor.send(Returned(log_offset=output.offset()))
            if host.is_paused:
                self._leave_paused(host)
        if self._buffer.abandoned:  # The objective caught it, and what it returned means nothing.
            raise Interrupted
        values = checked_values(result, len(self._study.directions))
        return result_with(values, host.result)

    def _call_objective(self, trial: optuna.Trial, host: WorkerHost) -> Any:
        objective, seed = (
            partial(self._spec.objective, trial),
            self._buffer.trial.user_attrs[attrs.SEED],
        )
        if self._leader is None:
            return objective()
        with marked_as_rank_0():
            return self._leader.run(objective, trial, host.info, seed)

    def _prepare(self, trial: optuna.Trial) -> WorkerHost:
        lease, root, directions = self._buffer.lease, self._options.root, self._study.directions
        seed, source = trial_seed(self._study.settings.seed, lease.number), None
        if attrs.CONFIRMS in self._buffer.trial.user_attrs:
            seed = self._buffer.trial.user_attrs[attrs.SEED]
        if resumes := self._buffer.trial.system_attrs.get(attrs.RESUMES):
            seed = seed if resumes["seed"] is None else resumes["seed"]
            source = trial_folders.trial_folder(self._folder.parent, resumes["number"])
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
            attempt_folder = trial_folders.begin_attempt(self._folder, lease.attempt, source=source)
            heading = output.heading(lease, seed, trial.params, self._options)
            self._cleanup.enter_context(output.captured(log, heading))
        except OSError:
            self._supervisor.send(Started(lease=lease, log=None, log_offset=0))
            raise
        self._supervisor.send(Started(lease=lease, log=log, log_offset=output.offset()))
        if self._buffer.sampling:
            others = [t for t in self._storage.known_trials() if t.number != lease.number]
            release = partial(self._storage.release_sampling_lock, self._buffer)
            self._sampling_lock = SamplingLock(trial.study.sampler, others, release)
            self._sampling_lock.suggested(self._buffer.trial)
        info = TrialInfo(
            number=lease.number,
            worker=lease.worker,
            seed=seed,
            root=root,
            folder=self._folder,
            attempt_folder=attempt_folder,
            resumes_from=source,
            switched_off=self._options.switched_off,
        )
        reports = self._report_driver()
        self._could_pause = isinstance(trial.study.pruner, CurvePruner) and len(directions) == 1
        # That sampler would take a paused trial's setting for untried.
        is_brute_force = isinstance(trial.study.sampler, optuna.samplers.BruteForceSampler)
        self._could_pause &= not (self._spec.callbacks or is_brute_force)
        may_pause = self._study.settings.pause and self._could_pause
        host = WorkerHost(
            info,
            self._supervisor,
            self._buffer,
            reports,
            self._after_progress,
            self._pausing,
            may_pause,
            self._leader,
        )
        host.publish(reports.progress())
        observe_trial(trial, self)
        type_queued_values(trial, only_fitting=attrs.FROM_TRIAL in trial.user_attrs)
        seed_trial(seed)
        return host

    def _report_driver(self) -> PlainReports:
        complete = self._storage.known_trials(TrialState.COMPLETE)[-20:]
        seconds = [status.seconds for status in map(trial_status, complete) if status.seconds]
        return PlainReports(
            self._buffer.lease.number,
            cast(Direction, self._study.directions[0]),
            epochs=max((len(trial.intermediate_values) for trial in complete), default=0),
            seconds=median(seconds) if seconds else None,
        )

    def _after_progress(self) -> None:
        self._gpu_check.look(has_run=bool(self._host and self._host.runs))
        if self._sampling_lock:
            self._sampling_lock.end()

    def _leave_paused(self, host: WorkerHost) -> None:
        epoch, reason = host.runs[-1].done, host.pause_reason
        output.note(f"# Paused after epoch {epoch}" + (f": {reason}" if reason else "."))
        noted = {attrs.OUTCOME: attrs.Outcome.PAUSED, attrs.REASON: reason}
        self._buffer.pause = Changes(
            user_attrs=_stored({**noted, attrs.SECONDS: self._seconds()}),
            system_attrs=_stored({attrs.PAUSED_AT: epoch}),
        )

    def _advise(self, host: WorkerHost, ending: RunResult) -> None:
        trial, settings = self._buffer.trial, self._study.settings
        can_pause = self._could_pause and any(run.can_pause for run in host.runs)
        if settings.pause and not can_pause and not ending.failed:
            self._supervisor.send(Notice(_CANNOT_PAUSE))
        elif can_pause and not settings.pause and ending.outcome is attrs.Outcome.PRUNED:
            self._supervisor.send(Notice(_COULD_PAUSE))
        if trial.user_attrs.get(attrs.BASELINE) and not ending.failed:
            given = trial.system_attrs.get(FIXED_PARAMS, {}).keys()
            for names, what in (
                (given - trial.params.keys(), "names {}, which the objective never asked for"),
                (trial.params.keys() - given, "lacks {}, so the sampler chose that"),
            ):
                if names:
                    listed = ", ".join(map(repr, sorted(names)))
                    self._supervisor.send(Notice(f"Warning: --baseline {what.format(listed)}."))

    def _seconds(self) -> float:
        before = sum(run.seconds_before for run in self._host.runs) if self._host else 0.0
        return round(time.monotonic() - self._began + before, 3)

    def _ending_after(self, error: BaseException) -> RunResult:
        # An objective may turn any exception into TrialPruned.
        cause = error.__context__ if is_pruning(error) else error
        if "DataLoader worker" in str(cause):
            self._supervisor.sleep(SIGNAL_DELAY_SECONDS)
        if self._buffer.abandoned or (cause and self._supervisor.should_interrupt(self._buffer)):
            raise Interrupted from None
        if isinstance(error, RankFailure):
            if (ended := error.ended).ending is None:
                await_kill()
            if ended.ending.failed:
                self.error = TrialError(reason=str(ended.ending.reason), traceback=ended.traceback)
            return ended.ending
        ending = result_after(self._host.result if self._host else None, error)
        if ending.failed:
            shown = "" if isinstance(error, BadResult) else user_traceback(error)
            expected = isinstance(error, self._spec.catch)
            self.error = TrialError(reason=str(ending.reason), traceback=shown, expected=expected)
            if isinstance(error, EveryTrialWouldFail):
                self.refusal = "Every trial would fail as this one has, so no other is started."
            is_oom = ending.outcome is attrs.Outcome.OOM
            self.needs_new_process = is_oom or corrupts_cuda_context(error)
            output.note(shown or self.error.reason)
        return ending

    def _end(self, ending: RunResult) -> None:
        host, trial = self._host, self._buffer.trial
        reason = ending.reason if ending.failed or attrs.REASON not in trial.user_attrs else None
        self._note(
            {
                attrs.OUTCOME: ending.outcome,
                attrs.ERROR if ending.failed else attrs.REASON: reason,  # The pruner's own stays.
                attrs.SECONDS: self._seconds(),
                attrs.ETA_SECONDS: 0.0 if attrs.ETA_SECONDS in trial.user_attrs else None,
            }
        )
        if attrs.CONFIRMS in trial.user_attrs:
            torch_seed = getattr(sys.modules.get("torch"), "initial_seed", lambda: None)()
            facts = {"fingerprint": self._study.settings.fingerprint, "torch_seed": torch_seed}
            self._buffer.add(Changes(system_attrs=_stored({attrs.CONFIRM_RUN: facts})))
        if host is None:
            return
        self._advise(host, ending)
        self._note(epoch_totals(host.runs))
        if not host.runs:
            self.resume_reports(math.inf)
            state = host.reports.state
            self._note({attrs.EPOCH: state.done or None, attrs.BEST: state.stopping.best})
            self._note({attrs.BEST_EPOCH: state.stopping.best_epoch})
        if "tensorboard" in self._options.switched_off or not host.info.attempt_folder.is_dir():
            return
        try:
            record_trial(
                self._folder,
                params=trial.params,
                distributions=trial.distributions,
                value=ending.values,
                failed=ending.failed,
                curve=None if host.runs else trial.intermediate_values,
            )
        except Exception as error:
            logger.warning("This trial has no row in TensorBoard: %r", error)

    def _note(self, noted: Mapping[str, Any]) -> None:
        self._buffer.add(Changes(user_attrs=_stored(noted)))


def _stored(noted: Mapping[str, Any]) -> dict[str, str]:
    return {key: store_json(value) for key, value in noted.items() if value is not None}
