import warnings
from contextlib import closing

import optuna
import pytest
from click.testing import CliRunner
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from trialyard.hpo.cli import main
from trialyard.storage import Storage

with warnings.catch_warnings(action="ignore"):
    SPACE = {
        "lr": FloatDistribution(1e-5, 1.0, log=True),
        "batch_size": IntDistribution(16, 4096, step=16),
        "optimizer": CategoricalDistribution(["adam", "sgd", "Adadelta é"]),
        "momentum": FloatDistribution(0.0, 0.9, step=0.1),
        "scale": FloatDistribution(1.0, 5000.0),
        "bias": CategoricalDistribution([True, False]),
        "clip": CategoricalDistribution([None, 0.5, 1]),
        "layers": CategoricalDistribution([(64,), (64, 32)]),
    }


class Desk:
    """Runs commands in this process, which is quicker, on a real database."""

    def __init__(self, folder, url):
        self.dir, self.url, self.storage = folder, url, Storage(url)
        self._studies = 0

    def __call__(self, *words, code=0, input=None, study=None):
        place = ["--storage", self.url, "--study", (study or self.study).study_name]
        result = CliRunner().invoke(
            main, [words[0], *place, *words[1:]], input, catch_exceptions=False
        )
        assert result.exit_code == code, result.output
        return result

    def new_study(self, space=SPACE, **options):
        self._studies += 1
        self.study = optuna.create_study(
            study_name=f"s{self._studies}", storage=self.storage, **options
        )
        if space:
            self.add(
                {
                    name: d.choices[0] if hasattr(d, "choices") else d.low
                    for name, d in space.items()
                },
                space,
            )
        return self.study

    def add(self, params, space=SPACE, **options):
        options.setdefault("values", [0.0] * len(self.study.directions))
        used = {name: space[name] for name in params}
        self.study.add_trial(
            optuna.trial.create_trial(params=params, distributions=used, **options)
        )

    def enqueue(self, data, *words, **options):
        (file := self.dir / "ideas.csv").write_bytes(
            data.encode() if isinstance(data, str) else data
        )
        return self("enqueue", "--from", str(file), *words, **options)

    def queue(self):
        waiting = self.study.get_trials(states=[optuna.trial.TrialState.WAITING])
        return [trial.system_attrs["fixed_params"] for trial in waiting]


@pytest.fixture(scope="module")
def shared_desk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("desk")
    made = Desk(folder, f"sqlite:///{folder}/studies.db")
    with closing(made.storage):
        yield made


@pytest.fixture
def desk(shared_desk):
    """With a new study, whose one trial shows all of SPACE."""
    shared_desk.new_study()
    return shared_desk


@pytest.fixture
def any_desk(tmp_path, url):
    made = Desk(tmp_path, url)
    with closing(made.storage):
        made.new_study()
        yield made
