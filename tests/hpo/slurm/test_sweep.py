"""A sweep file goes to ``submit`` as a script does."""

SWEEP = """\
command: report {x}
monitor: acc
direction: maximize
parameters:
  x: {low: 1, high: 9}
"""


def test_a_job_runs_a_program_that_its_set_up_provides(login, slurm):
    login.write("bin/report", '#!/bin/sh\necho "acc=$1"\n').chmod(0o755)
    login.write("sweep.yaml", SWEEP.replace("high: 9", "high: 0"))
    assert "line 5" in login("submit", "sweep.yaml", "--trials=2", code=2).err

    login.write("sweep.yaml", SWEEP)
    login("submit", "sweep.yaml", "--trials=2", "--setup=export PATH=$PWD/bin:$PATH")
    slurm.drained()
    assert login.study("sweep").direction.name == "MAXIMIZE"
    assert [trial.value - trial.params["x"] for trial in login.trials()] == [0, 0]
