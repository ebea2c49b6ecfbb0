"""The report's HTML: the templates, with the styles, the scripts and the data inside."""

import base64
import hashlib
import math
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup, escape
from optuna.trial import FrozenTrial, TrialState
from plotly.offline import get_plotlyjs

from ....observers.formatting import counted, duration, param_text
from ....storage import attrs
from ...analysis.advice import TRIALS_FOR_TREND, advise
from ...analysis.study_results import StudyResults
from .. import summary
from . import time_plots, value_plots
from .figures import Figure, colour_of, label, short

_MOST_CELLS = 400_000  # Of parameters, in the table of trials.
_MOST_TEXT = 2_000_000  # Characters, over all the different texts in that table.
_MOST_IN_HOVER = 8
_CODE = re.compile(r"`trialyard [a-z]+`|(?<= )--(?:seeds|trials)\b")


def render(studies: Sequence[StudyResults]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_resource),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    compact = {"separators": (",", ":"), "allow_nan": False, "ensure_ascii": False}
    environment.policies["json.dumps_kwargs"] = compact
    figures: list[dict[str, Any]] = []

    def place(figure: Figure, study: int | None) -> int:
        """Returns the figure's index. ``study`` is ``None`` for a plot of several."""
        figures.append({"traces": figure.traces, "layout": figure.layout, "study": study})
        return len(figures) - 1

    environment.filters.update(
        value=lambda value, digits=6: "–" if value is None else f"{value:.{digits}g}",
        # Unlike a missing value, the choice None is spelt out.
        setting=lambda value: f"{value:.6g}" if isinstance(value, float) else str(value),
        counted=counted,
        duration=duration,
        quoted=shlex.quote,
        with_code=_with_code,
    )
    environment.globals.update(
        attrs=attrs,
        colour_of=colour_of,
        place=place,
        summary=summary,
        time_plots=time_plots,
        value_plots=value_plots,
    )
    scripts = [get_plotlyjs(), _resource("report.js")]
    return environment.get_template("report.html").render(
        studies=studies,
        answers=list(map(_answer, studies)),
        tables=list(map(_trial_table, studies)),
        goals_differ=len({(tuple(s.metrics), tuple(s.maximize)) for s in studies}) > 1,
        made=datetime.now().astimezone().strftime("%Y-%m-%d at %H:%M %Z"),
        plot_data=lambda: {"figures": figures, "hovers": _hovers(studies, figures)},
        styles=_resource("report.css"),
        scripts=scripts,
        script_hashes=list(map(_hash, scripts)),
    )


def _answer(study: StudyResults) -> dict[str, Any]:
    """For what the report leads with: how sure the best setting is, and what to do next."""
    outcomes, advice = Counter(study.outcomes.values()), advise(study)
    candidates = study.confirmation.candidates if study.confirmation else []
    own = next((c for c in candidates if study.winner and c.number == study.winner.number), None)
    if own and not own.tied:
        advice.insert(
            0,
            f"Use the setting of trial {candidates[0].number}: on fresh seeds it did clearly "
            f"better than trial {own.number}.",
        )
    if not study.best and any(trial.state is TrialState.FAIL for trial in study.trials):
        advice.insert(0, "Look at the failures below. After a fix, `trialyard retry` reruns them.")
    file = study.system_attrs.get(attrs.CODE, {}).get("file") or ""
    unended = [name for name in ("running", "paused", "waiting") if outcomes[name]]
    return {
        "outcomes": outcomes.most_common(),
        "unended": ", ".join(f"{outcomes[name]:,} {name}" for name in unended),
        "confirmed_winner": own,
        "advice": advice,
        "knows_file": file.lower().endswith((".py", ".yaml", ".yml")),
        "is_too_small": len(study.importance[0].best_first) < TRIALS_FOR_TREND,
    }


def _trial_table(study: StudyResults) -> dict[str, Any]:
    """For the page's script. A cell is a number, ``None``, or a list of one index into ``texts``.

    The parameters that mattered come first, and the rows start in the order of merit.
    """
    names = study.parameters(*range(len(study.metrics)))
    shown = names[: max(_MOST_CELLS // max(len(study.trials), 1), 1)]
    sound = (trial for trial in study.ranked if not study.failure_kind(trial))
    by_merit = dict.fromkeys(trial.number for trial in (*study.best, *sound))
    places = {number: place for place, number in enumerate(by_merit)}
    on_front = {trial.number for trial in study.best if not study.has_one_objective}
    has_versions = summary.several_versions(study.code_versions)
    texts: dict[str, int] = {}

    def cell(value: Any) -> Any:
        if value is None or (type(value) is int and abs(value) < 2**53):
            return value
        if isinstance(value, float) and math.isfinite(value):
            return short(value, 6)
        return [texts.setdefault(str(value), len(texts))]

    def merit(trial: FrozenTrial) -> tuple[float, float]:
        score = study.score(trial)
        loss = math.inf if score is None else study.signs[0] * score
        return places.get(trial.number, math.inf), loss

    rows = []
    for trial in sorted(study.trials, key=merit):
        status = study.statuses[trial.number]
        # Unlike a missing value, the choice None is spelt out.
        params = {name: "None" if value is None else value for name, value in trial.params.items()}
        row = [
            trial.number,
            "Pareto front" if trial.number in on_front else study.outcomes[trial.number],
            *_shown_values(study, trial),
            *map(params.get, shown),
            status.folds_planned and f"{status.folds_trained}/{status.folds_planned}",
            status.epochs_trained,
            status.seconds and short(status.seconds, 3),
            status.worker,
            trial.system_attrs.get(attrs.CODE_VERSION) if has_versions else None,
            status.reason,
        ]
        rows.append(list(map(cell, row)))
    meaning = value_plots.score_meaning(study)
    notes = [f"The best trials come first. One that was not completed shows {meaning}."]
    if len(shown) < len(names):
        notes.append(f"This shows {len(shown):,} of the {len(names):,} parameters.")
    longest = max(_MOST_TEXT // max(len(texts), 1), 40)
    if is_cut := sum(map(len, texts)) > _MOST_TEXT:
        notes.append(f"To keep the file small, texts are cut to {longest} characters.")
    last = ("Folds", "Epochs", "Seconds", "Worker", "Code", "Reason")
    return {
        "columns": ["Trial", "Outcome", *study.metrics, *shown, *last],
        "rows": rows,
        "texts": [text[:longest] if is_cut else text for text in texts],
        "notes": notes,
    }


def _shown_values(study: StudyResults, trial: FrozenTrial) -> Sequence[float | None]:
    if trial.state is TrialState.COMPLETE:
        return list(trial.values)
    return [study.score(trial, objective) for objective in range(len(study.metrics))]


def _hovers(studies: Sequence[StudyResults], figures: list[dict[str, Any]]) -> list[dict[int, str]]:
    """For each study, a description of each trial that is drawn."""
    hovers = []
    for index, study in enumerate(studies):
        traces = (trace for each in figures if each["study"] == index for trace in each["traces"])
        drawn = {number for trace in traces for number in trace.get("customdata", ())}
        hovers.append({n: _hover_text(study, t) for n, t in study.by_number.items() if n in drawn})
    return hovers


def _hover_text(study: StudyResults, trial: FrozenTrial) -> str:
    """In plotly's markup."""
    values = zip(study.metrics, _shown_values(study, trial), strict=True)
    params = list(trial.params.items())
    lines = [
        f"<b>Trial {trial.number}</b>, {label(study.outcomes[trial.number])}",
        *(f"<b>{label(name, 24)}: {value:.6g}</b>" for name, value in values if value is not None),
        *(f"{label(n, 24)}: {label(param_text(v), 24)}" for n, v in params[:_MOST_IN_HOVER]),
        *(["…"] if len(params) > _MOST_IN_HOVER else []),
    ]
    return "<br>".join(lines)


def _resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _with_code(text: str) -> Markup:
    """Our commands and flags, in a sentence that was written for the terminal, are set as code."""
    return Markup(_CODE.sub(lambda found: f"<code>{found[0].strip('`')}</code>", str(escape(text))))


def _hash(script: str) -> str:
    """The page's security policy runs only the scripts that it lists in this way."""
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
