"""A study's progress as whole lines, for a pipe or a log."""

from __future__ import annotations

from ...observers.formatting import duration, progress_line
from ...storage.snapshots import Overview, TrialStatus
from ..eta.study_eta import eta_text, study_percent
from .styled_text import counted, values_text

# Lines come often at first, to show that all is well, and seldom once a study has run for long.
_SHORTEST_PAUSE_SECONDS = 5.0
_LONGEST_PAUSE_SECONDS = 60.0
_PAUSE_SHARE_OF_AGE = 0.05


class LogLines:
    def __init__(self) -> None:
        self._began: float | None = None
        self._announced: set[int] = set()
        self._ended_count = 0
        self._paused: set[tuple[int, int | None]] = set()
        self._last_of_worker: dict[int, tuple[float, str]] = {}

    def news(self, overview: Overview, now: float) -> list[str]:
        """A line for each trial that has just ended, and for each worker that is due."""
        ended_count = overview.counts.done + overview.counts.failed
        if self._began is None:
            self._began, self._ended_count = now, ended_count
            self._announced = {trial.number for trial in overview.recent}
            self._paused = {(trial.number, trial.epochs_trained) for trial in overview.paused}
        paused = [t for t in overview.paused if (t.number, t.epochs_trained) not in self._paused]
        self._paused.update((trial.number, trial.epochs_trained) for trial in paused)
        ended = [trial for trial in overview.recent if trial.number not in self._announced]
        self._announced.update(trial.number for trial in ended)
        missed = ended_count - self._ended_count - len(ended)
        self._ended_count = ended_count

        lines = [self._ending(trial, overview) for trial in [*paused, *ended]]
        if missed > 0 and ended and len(ended) == len(overview.recent):
            lines.insert(0, f"{counted(missed, 'more trial')} ended; `trialyard export` lists all.")
        return lines + self._running(overview, now, age=now - self._began)

    def _running(self, overview: Overview, now: float, age: float) -> list[str]:
        pause = min(max(age * _PAUSE_SHARE_OF_AGE, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
        lines = []
        for worker in overview.workers:
            activity = worker.activity
            if activity is None or activity.trial in self._announced:
                continue
            printed_at, printed = self._last_of_worker.get(worker.id, (now - pause, ""))
            if printed and now - printed_at < pause:
                continue
            line = progress_line(
                worker=worker.id,
                percent=study_percent(overview),
                trial=activity.trial,
                epoch=activity.epoch,
                epochs=activity.epochs,
                step=activity.step,
                steps=activity.steps,
                eta_seconds=activity.eta_seconds,
                metrics=activity.metrics,
            )
            if line != printed:
                self._last_of_worker[worker.id] = (now, line)
                lines.append(line)
        return lines

    def _ending(self, trial: TrialStatus, overview: Overview) -> str:
        line = progress_line(
            worker=trial.worker,
            percent=study_percent(overview),
            trial=trial.number,
            epoch=trial.epochs_trained,
            epochs=trial.epochs_planned,
        )
        line += f" {trial.outcome}"
        if trial.values:
            line += f" with {values_text(trial.values, 5)}"
        if trial.seconds is not None:
            line += f" after {duration(trial.seconds)}"
        if trial.reason:
            line += f": {trial.reason}"
        study = []
        if len(overview.directions) == 1 and overview.best:
            best = overview.best[0]
            study.append(f"best {values_text(best.values, 5)} (#{best.number})")
        if eta := eta_text(overview):
            study.append(f"study ETA {eta}")
        return f"{line} | {', '.join(study)}" if study else line
