import cluster
import pytest
from objectives import SAVING
from yard import has_namespaces, require


@pytest.fixture
def slurm():
    require(cluster.installed(), "slurm-wlm")
    if not has_namespaces():
        pytest.skip("a second host name needs the right to make namespaces")
    with cluster.Cluster(other_node=True) as started:
        yield started


def test_a_trial_moves_to_another_node_with_its_checkpoint(login, slurm):
    login.write("train.py", SAVING)
    login.hold("0-4", "1-4")
    flags = ("--trials=3", "--pruner=none", "--partition=both", "--cpus=8")
    flags += ("--lease-timeout=3", "--setup=export OMP_NUM_THREADS=1")
    login.submit(*flags, "--jobs=2", "--idle-timeout=10m")
    login.held("0-4"), login.held("1-4")
    workers = {}

    def both_are_listed():
        workers.update({each["trial"]: each for each in login.json("status")["workers"]})
        return {0, 1} <= workers.keys()

    cluster.wait_gently(both_are_listed)
    assert [workers[n]["host"] == "other" for n in (0, 1)].count(True) == 1
    slurm("scancel", workers[0]["job"])
    slurm.until(workers[0]["job"], "State", "CANCELLED")
    login.hold()
    slurm.until(workers[1]["job"], "State", "COMPLETED")
    assert login.states() == ["COMPLETE"] * 3
    assert login.trials()[0].user_attrs["yard:worker"] == workers[1]["id"]
    assert [epoch for trial, epoch in login.ledger() if trial == 0] == [1, 2, 3, 4, *range(4, 11)]
