"""A ``torch.profiler`` trace of a few steps."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .base import Observer, Progress


class Profiler(Observer):
    """Traces ``steps`` steps, after the first ``skip``, into ``trace-PHASE.json``.

    The file is in the trial's folder, or in ``dir``; Perfetto and ``chrome://tracing`` open it.
    Other options go to ``torch.profiler.profile``, such as ``profile_memory=True``.
    """

    _state_key = "Profiler"

    def __init__(
        self, *, steps: int = 3, skip: int = 2, dir: str | Path | None = None, **options: Any
    ) -> None:
        if steps < 1 or skip < 0:
            raise ValueError(f"steps must be 1 or more and skip 0 or more, not {steps}, {skip}.")
        self._steps = steps
        self._skip = skip
        self._dir = None if dir is None else Path(dir).absolute()
        self._options = options
        self._seen = 0
        self._profile: Any = None
        self.path: Path | None = None
        """The trace, once it is written."""

    def on_step_start(self, progress: Progress) -> None:
        if self._seen == self._skip and self.path is None and self._profile is None:
            import torch

            self._profile = torch.profiler.profile(**{"record_shapes": True, **self._options})
            self._profile.start()

    def on_step(self, progress: Progress) -> None:
        self._seen += 1
        if self._seen >= self._skip + self._steps:
            self._finish(progress)

    def on_end(self, progress: Progress) -> None:
        self._finish(progress)

    def state_dict(self) -> dict[str, Any]:
        return {"trace": self.path and self.path.name}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.path = self.path or (state["trace"] and Path(state["trace"]))

    def on_start(self, progress: Progress) -> None:
        self._seen = 0
        # One trace for a run, however many attempts and evaluations it has.
        known = self.path and self._folder(progress) / self.path.name
        self.path = known if known and known.exists() else None

    def _folder(self, progress: Progress) -> Path:
        return self._dir or progress.dir or Path("runs").absolute()

    def _finish(self, progress: Progress) -> None:
        profile, self._profile = self._profile, None
        if profile is None:
            return
        profile.stop()
        phase = "".join(char if char.isalnum() else "_" for char in progress.phase)
        self.path = self._folder(progress) / f"trace-{phase}.json"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(self.path))
