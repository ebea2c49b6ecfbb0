"""What we rely on in Optuna beyond its public interface. Run these first on a new release."""

import optuna
from optuna.distributions import FloatDistribution
from optuna.storages import InMemoryStorage

from trialyard.storage import optuna_private as private


def test_a_study_and_a_trial_tell_their_ids_and_storage():
    storage = InMemoryStorage()
    optuna.create_study(storage=storage).ask()
    study = optuna.create_study(storage=storage, study_name="second")
    study.ask()
    assert private.storage_of(study) is storage
    assert private.study_id_of(study) == storage.get_study_id_from_name("second") == 1
    assert private.trial_id_of(study.trials[0]) == 1
    assert all(isinstance(each, private.FrozenStudy) for each in storage.get_all_studies())


def test_a_database_shows_its_url_and_its_tables(tmp_path):
    url = f"sqlite:///{tmp_path}/studies.db"
    assert private.without_cache(private.storage_of(optuna.create_study(storage=url))).url == url
    assert "trial_params" in private.table_models().BaseModel.metadata.tables


def test_stopping_is_seen_and_allowed_outside_optimize():
    study = optuna.create_study()
    private.set_stopped(study, False)
    assert not private.is_stopped(study)
    study.stop()
    assert private.is_stopped(study)


def test_constraints_are_read():
    sampler = optuna.samplers.TPESampler(constraints_func=lambda trial: [trial.number - 0.5])
    study = optuna.create_study(sampler=sampler)
    study.optimize(lambda trial: 0.0, n_trials=2)
    assert [private.constraints_of(trial) for trial in study.trials] == [[-0.5], [0.5]]
    assert [private.is_feasible(trial) for trial in study.trials] == [True, False]


def test_distributions_and_grids_are_described():
    unit = FloatDistribution(0, 1)
    assert (private.contains(unit, 0.5), private.contains(unit, 2)) == (True, False)
    assert private.attributes_of(unit) == {"low": 0, "high": 1, "log": False, "step": None}
    space = {"a": [1, 2, 3], "b": [0, 1]}
    assert private.grid_of(optuna.samplers.GridSampler(space)) == (space, 6)


def test_queued_values_are_found_and_can_be_edited():
    study = optuna.create_study()
    study.enqueue_trial({"x": 0.25})
    assert study.trials[0].system_attrs[private.FIXED_PARAMS] == {"x": 0.25}

    class Editing(private.DrawingTrial):
        def draw(self, name, distribution):
            self.queued[name] = 0.75
            return super().draw(name, distribution)

    study.ask()
    trial = Editing(study, private.trial_id_of(study.trials[0]))
    assert trial.suggest_float("x", 0, 1) == 0.75
    assert study.trials[0].system_attrs[private.FIXED_PARAMS] == {"x": 0.25}
    private.latest(trial).user_attrs["seen"] = True
    assert trial.user_attrs == {"seen": True}


def test_a_study_moves_to_another_storage_with_a_sampler_that_has_been_used():
    def objective(trial):
        return trial.suggest_float("x", 0, 1)

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(multivariate=True))
    study.optimize(objective, n_trials=2)
    other = InMemoryStorage()
    optuna.create_study(storage=other)
    target = optuna.create_study(storage=other, study_name="target")
    private.rebind(study, "target", other)
    study.optimize(objective, n_trials=1)
    assert len(target.trials) == 1


def test_ask_looks_for_a_queued_trial_and_then_creates_one():
    """A worker's storage hands over the trial that it has claimed by this order of calls."""
    calls = []

    class Spy(InMemoryStorage):
        def get_all_trials(self, *args, **kwargs):
            calls.append("look")
            return super().get_all_trials(*args, **kwargs)

        def create_new_trial(self, *args, **kwargs):
            calls.append("create")
            return super().create_new_trial(*args, **kwargs)

    optuna.create_study(storage=Spy(), sampler=optuna.samplers.RandomSampler()).ask()
    assert calls == ["look", "create"]


def test_the_schemas_revision_is_the_one_that_optuna_stamps():
    assert private.schema_revision() == optuna.storages.RDBStorage("sqlite://").get_head_version()
