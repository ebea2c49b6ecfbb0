from contextlib import ExitStack, closing

import pytest
import servers
from storm import Storm
from yard import Yard, require


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "mariadb"])
def test_a_storm_of_faults_changes_no_curve(tmp_path, kind):
    with ExitStack() as stack:
        url, outage = None, lambda: servers.locked(yard.dir / "runs/studies.db")
        if kind != "sqlite":
            require(servers.installed(kind), servers.PACKAGES[kind])
            server = stack.enter_context(servers.Server(kind))
            url, outage = server.url, server.crashed
        yard = stack.enter_context(closing(Yard(tmp_path, url)))
        storm = Storm(yard, seed=2, workers=1, outage=outage)
        faults = ["kill_worker", "kill_worker", "freeze_runner", "crash_database"]
        found, expected = storm.run(faults, trials=60, step_seconds=0.2)
    assert found == expected
    assert [len(curve) for *_, curve, _ in found] == [10] * 60
