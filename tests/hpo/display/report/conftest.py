import json
import math
import random
import re
from contextlib import closing
from datetime import datetime, timedelta
from html import unescape

import optuna
import pytest
from click.testing import CliRunner
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from trialyard.hpo.cli import main
from trialyard.storage import Storage, attrs

START = datetime(2026, 1, 1)
SPACE = {
    "lr": FloatDistribution(1e-5, 1e-1, log=True),
    "layers": IntDistribution(1, 4),
    "optimizer": CategoricalDistribution(["adam", "sgd", None]),
    "momentum": FloatDistribution(0, 0.99),
}


class Page:
    """A report, as far as it can be read without a browser."""

    def __init__(self, path):
        self.path, self.html = path, path.read_text(encoding="utf-8")
        body = self.html.partition("<main>")[2].partition("</main>")[0]
        self.text = " ".join(unescape(re.sub(r"</?b>|(<[^>]*>)", self._gap, body)).split())
        self.tables = self._data("table-data")
        self.figures = figures = self._data("plot-data")["figures"]
        titled = re.findall(r'<figcaption>(.*?)</figcaption>\s*<div[^>]*figure="(\d+)"', body)
        self.titled = {unescape(title): figures[int(index)] for title, index in titled}

    def _data(self, name):
        return json.loads(re.search(rf'id="{name}">(.*?)</script>', self.html)[1])

    @staticmethod
    def _gap(tag):
        return " " if tag[1] else ""


class Reporter:
    """Makes studies in a real database, and runs the command in this process."""

    def __init__(self, folder):
        self.folder, self.dir = folder, folder / "runs"
        self.url = f"sqlite:///{self.dir}/studies.db"

    def run(self, *words, code=0):
        arguments = ["report", "--dir", self.dir, "-o", self.folder / "report.html", *words]
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    def __call__(self, *words):
        self.run(*words)
        return Page(self.folder / "report.html")

    def add(self, name, trials, metrics=None, **options):
        with closing(Storage(self.url)) as storage:
            study = optuna.create_study(study_name=name, storage=storage, **options)
            if metrics:
                storage.set_study_system_attr(study._study_id, attrs.METRIC_NAMES, metrics)
            study.add_trials(trials)

    @staticmethod
    def trial(value=None, params=None, *, space=SPACE, span=(0, 1), noted=None, **fields):
        made = create_trial(
            value=value,
            params=params or {},
            distributions={name: space[name] for name in params or {}},
            user_attrs={f"yard:{key}": each for key, each in (noted or {}).items()},
            **fields,
        )
        made.datetime_start = START + timedelta(seconds=span[0])
        if made.state.is_finished():
            made.datetime_complete = START + timedelta(seconds=span[1])
        return made

    @classmethod
    def varied(cls, count=60):
        """Trial 0 is the baseline. Higher rates are better, and four layers run out of memory."""
        draw, trials = random.Random(0), []
        for number in range(count):
            params = {"lr": 10 ** draw.uniform(-5, -1), "layers": draw.randint(1, 4)}
            params = {"lr": 1e-4, "layers": 2} if number == 0 else params
            params["optimizer"] = draw.choice(["adam", "sgd", None])
            params |= {"momentum": draw.uniform(0, 0.99)} if params["optimizer"] == "sgd" else {}
            loss = -math.log10(params["lr"])
            epochs, state, noted = 10, TrialState.COMPLETE, {"baseline": number == 0}
            if params["layers"] == 4:
                epochs, state = 0, TrialState.FAIL
                noted = {"outcome": "oom", "error": f"OutOfMemoryError: wanted {number} MiB"}
            elif loss > 3 and number:
                epochs, state = 1 + number % 3, TrialState.PRUNED
            curve = {epoch: loss + 1 / epoch - 0.1 for epoch in range(1, epochs + 1)}
            start = number // 2 * 10
            trials.append(
                cls.trial(
                    curve.get(epochs),
                    params,
                    state=state,
                    intermediate_values=curve,
                    span=(start, start + (epochs or 1)),
                    noted=noted | {"worker": number % 2, "seconds": epochs or 1},
                )
            )
        return trials


@pytest.fixture(scope="module")
def reporter_in():
    return Reporter


@pytest.fixture
def report(request, tmp_path, monkeypatch):
    if "browser" not in request.fixturenames:  # Only that needs plotly's five megabytes.
        monkeypatch.setattr("trialyard.hpo.display.report.page.get_plotlyjs", str)
    monkeypatch.delenv("TRIALYARD_STORAGE", raising=False)
    return Reporter(tmp_path)
