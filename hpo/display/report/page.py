"""The report's HTML: the templates, with the styles, the scripts and the data inside."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from collections.abc import Sequence
from datetime import datetime
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup, escape
from plotly.offline import get_plotlyjs

from ....observers.formatting import counted, duration
from .answer import setting_text, value_text, worker_seconds
from .figures import BASELINE, BEST, Figure, colour_of
from .progress_plots import comparison_figures, study_colour
from .sections import sections_of
from .study_data import StudyData
from .tables import hover_text

_CODE = re.compile(r"`trialyard [a-z]+`|(?<= )--(?:seeds|trials)\b")


class _PlotData:
    """Gathers the figures as the template places them, with a description of each drawn trial."""

    def __init__(self, studies: Sequence[StudyData]) -> None:
        self._studies = studies
        self._trials = [{trial.number: trial for trial in study.trials} for study in studies]
        self.figures: list[dict[str, Any]] = []
        self.hovers: list[dict[int, str]] = [{} for _ in studies]

    def add(self, figure: Figure, study: int | None) -> int:
        """Returns the figure's index. ``study`` is ``None`` for a plot of several."""
        if study is not None:
            numbers = {number for trace in figure.traces for number in trace.get("customdata", ())}
            for number in sorted(numbers - self.hovers[study].keys()):
                trial = self._trials[study][number]
                self.hovers[study][number] = hover_text(self._studies[study], trial)
        self.figures.append({"traces": figure.traces, "layout": figure.layout, "study": study})
        return len(self.figures) - 1


def render(studies: Sequence[StudyData]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_resource),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        value=value_text,
        setting=setting_text,
        counted=counted,
        duration=duration,
        script_json=_script_json,
        with_code=_with_code,
    )
    environment.globals.update(
        plots=_PlotData(studies),
        colour_of=lambda name: {"best": BEST, "baseline": BASELINE}.get(name) or colour_of(name),
        study_colour=study_colour,
        worker_seconds=worker_seconds,
    )
    scripts = [get_plotlyjs(), _resource("plots.js"), _resource("table.js")]
    return environment.get_template("report.html").render(
        parts=[sections_of(study) for study in studies],
        comparison=comparison_figures(studies) if len(studies) > 1 else [],
        goals_differ=len({(tuple(s.metrics), tuple(s.maximize)) for s in studies}) > 1,
        made=datetime.now().astimezone().strftime("%Y-%m-%d at %H:%M %Z"),
        styles=_resource("report.css"),
        scripts=scripts,
        script_hashes=list(map(_hash, scripts)),
    )


def _resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _with_code(sentence: str) -> Markup:
    """Our commands and flags, in a sentence that was written for the terminal, are set as code."""
    return Markup(
        _CODE.sub(lambda found: f"<code>{found[0].strip('`')}</code>", str(escape(sentence)))
    )


def _script_json(data: object) -> str:
    """With no ``<``, no text can end the script element that holds it."""
    text = json.dumps(data, separators=(",", ":"), allow_nan=False, ensure_ascii=False)
    return text.replace("<", "\\u003c")


def _hash(script: str) -> str:
    """The page's security policy runs only the scripts that it lists in this way."""
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
