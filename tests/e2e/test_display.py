import re

from tmux import Pane
from yard import COMMAND, wait_until

NASTY = "\x1b[2J[red]x"
NASTY_AS_TEXT = r"\x1b[2J[red]x"
# Trial 0 fails, 1 finishes, and the later ones wait in their third epoch until there is a `go`.
SCRIPT = f"""
    import os, sys, time, tqdm, trialyard

    def objective(trial):
        trial.suggest_categorical("mode", [{NASTY!r}])
        if trial.number == 0:
            raise ValueError({NASTY!r})
        with trialyard.observe(trial, epochs=4, patience=3) as run:
            for epoch in run.epochs():
                print(f"trial {{trial.number}} says epoch {{epoch}}")
                for _ in run.steps(tqdm.tqdm(range(10), desc="bar", mininterval=0)):
                    time.sleep(0.005)
                while trial.number > 1 and epoch == 3 and not os.path.exists("go"):
                    time.sleep(0.02)
                run.report(1 / epoch)
        return run.best
"""
RUN = ("run", "train.py", "--direction=minimize", "--trials=3", "--workers=2", "--pruner=none")
WAITING_ROW = re.compile(r"^[01] +\S+ +cpu +[23] +3/4 .*█▁ +0\.5 +0/3$", re.MULTILINE)


def both_workers_wait(pane):
    def screen():
        text = pane.wait_for()
        return len(WAITING_ROW.findall(text)) == 2 and "1 complete" in text and text

    return wait_until(screen, "two rows in their third epoch", seconds=120)


def test_prints_bars_and_escape_codes_do_not_tear_the_live_view(yard):
    yard.write("train.py", SCRIPT)
    with Pane([*COMMAND, *RUN, f"--study={NASTY}"], cwd=yard.dir, env=yard.env) as pane:
        table = both_workers_wait(pane).rpartition(f"\n{NASTY_AS_TEXT}  ━")[2]
        assert f"mode={NASTY_AS_TEXT}" in table and f"ValueError: {NASTY_AS_TEXT}" in table
        (yard.dir / "go").touch()
        pane.wait_for("exit status 0")
        text = pane.text("-J")
    above, below = text.split(f"{NASTY_AS_TEXT}  ━")
    for trial in (1, 2, 3):
        said = re.findall(rf"^\[W:  [01]\] trial {trial} says epoch (\d)$", above, re.MULTILINE)
        assert said == ["1", "2", "3", "4"]
    assert "bar:" not in text and "bar: 100%" in yard("logs", 1).out
    assert "complete" not in above and "[W:" not in below
    assert "3/3 trials" in below and "Best trials" in below


def test_status_watch_follows_a_run_whose_own_log_has_plain_lines(yard):
    yard.write("train.py", SCRIPT)
    run = yard.start(*RUN)
    wait_until(yard.trials)
    with Pane([*COMMAND, "status", "--watch"], cwd=yard.dir, env=yard.env) as pane:
        both_workers_wait(pane)
        (yard.dir / "go").touch()
        assert pane.wait_for("3/3 trials").count("train  ━") == 1
    log = run.finish().err
    assert not re.search("[\x00-\x09\x0b-\x1f]", log)
    for trial in range(4):
        assert re.search(rf"^(\[W:  [01]\] )?HPO \[ *[\d.]+%\] Trial {trial} ", log, re.MULTILINE)
