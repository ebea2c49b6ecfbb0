import pytest
import sqlalchemy
from leased_study import Study
from optuna.trial import TrialState

from trialyard.storage import Storage
from trialyard.storage.queue import leases
from trialyard.storage.rows.trial_rows import Changes
from trialyard.storage.sql import schema


@pytest.mark.parametrize("already_added", [0, 1], ids=["version 1", "cut short halfway"])
def test_earlier_tables_are_migrated_with_their_rows(url, already_added):
    study = Study(url)
    lease = study.claim(0)
    engine = study.storage._database.engine
    with engine.connect() as connection:
        for column in ["steps", "steps_at_crash", "paused"][already_added:]:
            connection.exec_driver_sql(f"ALTER TABLE yard_leases DROP COLUMN {column}")
        connection.exec_driver_sql("UPDATE yard_version SET version = 1")
    study.storage.close()

    result = Changes(state=TrialState.COMPLETE, values=[1.0])
    Storage(url)._write(lambda session: leases.write(session, lease, result, 3, 70))
    with engine.connect() as connection:
        query = "SELECT version, epochs, steps FROM yard_version, yard_leases"
        assert connection.execute(sqlalchemy.text(query)).all() == [(schema.VERSION, 3, 70)]
