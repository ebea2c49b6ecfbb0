"""A study with one runner, driven through the storage alone."""

from functools import partial

import optuna
from optuna.study import StudyDirection

from trialyard.storage import Storage, attrs
from trialyard.storage.queue import leases, runners
from trialyard.storage.queue.claims import claim
from trialyard.storage.rows import study_rows


class Study:
    def __init__(self, url, budget=2, name="s"):
        self.storage = Storage(url)
        self.write = self.storage._write
        self.runner = runners.Runner(lease_seconds=600)

        def create(session):
            study_id, _ = study_rows.create(session, name, [StudyDirection.MINIMIZE])
            study_rows.system_attrs.set(session, study_id, attrs.BUDGET, {"trials": budget})
            key = study_rows.register(session, study_id)
            runners.write_heartbeat(session, key, self.runner)
            return key

        self.key = self.write(create)
        self.optuna = optuna.load_study(study_name=name, storage=self.storage)

    def claim(self, worker):
        return self.write(partial(claim, key=self.key, runner=self.runner.id, worker=worker))

    def send(self, lease, changes):
        self.write(lambda session: leases.write(session, lease, changes, 0))
