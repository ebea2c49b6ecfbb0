"""One short storm on each database. benchmarks/chaos.py has the long one."""

from contextlib import ExitStack, closing

import pytest
import servers
from storm import Storm
from yard import Yard


@pytest.mark.parametrize("kind", servers.KINDS)
def test_a_storm_of_faults_changes_no_curve(tmp_path, kind):
    pause, through_optimize = kind == "postgres", kind == "mariadb"
    with ExitStack() as stack:
        url, outage = None, lambda: servers.locked(yard.dir / "runs/studies.db")
        if kind != "sqlite":
            server = stack.enter_context(servers.server_of(kind))
            url, outage = server.url, server.crashed
        yard = stack.enter_context(closing(Yard(tmp_path, url)))
        storm = Storm(
            yard,
            seed=2,
            workers=1 + through_optimize,
            outage=outage,
            lease_seconds=1,
            outage_seconds=1.5,
        )
        faults = ["kill_worker", "terminate_runner", "freeze_runner", "crash_database"]
        trials = 40 if pause else 14 + 14 * through_optimize
        found, expected = storm.run(
            faults,
            trials=trials,
            step_seconds=0.1,
            seconds=12,
            pause=pause,
            through_optimize=through_optimize,
        )
        pauses = [trial.system_attrs.get("yard:paused_at") for trial in yard.trials()]
    if not pause:
        assert found == expected
        assert [len(curve) for *_, curve, _ in found] == [10] * trials
        return
    assert {outcome for *_, outcome in found} == {"finished", "pruned"}
    for (*_, curve, _), (*_, whole, _) in zip(found, expected, strict=True):
        assert curve and curve.items() <= whole.items()
    # Which paused trials go on depends on the faults' timing, so e2e/test_pausing.py checks that.
    assert any(pauses)
