from contextlib import ExitStack, closing

import pytest
import servers
from storm import Storm
from yard import Yard


@pytest.mark.parametrize("kind", servers.KINDS)
def test_a_storm_of_faults_changes_no_curve(tmp_path, kind):
    with ExitStack() as stack:
        url, outage = None, lambda: servers.locked(yard.dir / "runs/studies.db")
        if kind != "sqlite":
            server = stack.enter_context(servers.server_of(kind))
            url, outage = server.url, server.crashed
        yard = stack.enter_context(closing(Yard(tmp_path, url)))
        storm = Storm(yard, seed=2, workers=1, outage=outage)
        faults = ["kill_worker", "kill_worker", "freeze_runner", "crash_database"]
        found, expected = storm.run(faults, trials=60, step_seconds=0.2)
    assert found == expected
    assert [len(curve) for *_, curve, _ in found] == [10] * 60


def test_nor_does_it_with_pausing_on(tmp_path):
    with servers.server_of("postgres") as server, closing(Yard(tmp_path, server.url)) as yard:
        storm = Storm(yard, seed=3, workers=1, outage=server.crashed)
        faults = ["kill_worker", "terminate_runner", "freeze_runner", "crash_database"]
        found, expected = storm.run(faults, trials=100, step_seconds=0.3, pause=True)
        pauses = [trial.system_attrs.get("yard:paused_at") for trial in yard.trials()]
    assert {outcome for *_, outcome in found} == {"finished", "pruned"}
    for (*_, curve, _), (*_, whole, _) in zip(found, expected, strict=True):
        assert curve and curve.items() <= whole.items()
    assert any(at and len(curve) > at for at, (*_, curve, _) in zip(pauses, found, strict=True))
