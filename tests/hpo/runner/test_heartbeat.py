from contextlib import closing

from leased_study import Study
from proxy import Proxy

from trialyard.hpo.runner.heartbeat import HeartbeatThread
from trialyard.storage.queue.runners import Runner


def test_a_job_gets_through_when_every_second_answer_is_lost(server, tmp_path):
    with closing(Proxy(server("postgres").new_database())) as proxy:
        study, runner = Study(proxy.url), Runner(lease_seconds=0.01)  # Every cycle has a heartbeat.
        heartbeat = HeartbeatThread(study.storage._database, study.key, runner, tmp_path, lambda: 0)
        proxy.lose_every = 2
        jobs = [heartbeat.submit(lambda session, n=n: n) for n in range(6)]
        assert [job.result(60) for job in jobs] == list(range(6))
        heartbeat.close()
        assert heartbeat.closed(60) and proxy.lost >= 3
