"""CPU time and peak memory of load_results, export and enqueue, beside Optuna's own readers.

    python benchmarks/export.py [TRIALS]

Each trial has 8 parameters and 50 epochs, with the epochs.csv that `fit` would have written. The
study is measured at a quarter of its size too, which shows how the time grows.
"""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

PARAMETERS, EPOCHS = 8, 50
HEADER = (
    "epoch,loss,val_loss,lr/group_0,throughput/samples_per_sec,throughput/epoch_seconds,"
    "loss/val_ema,loss/best_val_ema,early_stopping/epochs_no_improve,loss/train_val_gap\n"
)
TIMED = """
import time, optuna, pandas, trialyard.hpo.analysis.export
began = time.process_time()
{}
print(f"{{time.process_time() - began:.2f}} s without the imports")
"""
OURS = "assert len(trialyard.load_results(dir='.').curves) == {rows}"
OPTUNAS = """optuna.load_study(study_name="study", storage="sqlite:///studies.db").trials_dataframe(
    ("number", "value", "params", "user_attrs", "intermediate_values"))"""


def fill(root, count):
    import filled
    import optuna

    space = {f"p{i}": optuna.distributions.FloatDistribution(0, 1) for i in range(PARAMETERS)}
    noted = {"yard:outcome": "finished", "yard:epoch": EPOCHS, "yard:best_epoch": 7}
    noted |= {"yard:best": 0.5, "yard:seed": 1, "yard:seconds": 1.5, "yard:worker": 0}
    cells = ([repr(random.random()) for _ in range(9)] for _ in range(EPOCHS))
    text = HEADER + "".join(f"{e},{','.join(row)}\n" for e, row in enumerate(cells, 1))
    trials = []
    for number in range(count):
        (root / str(number)).mkdir()
        (root / f"{number}/epochs.csv").write_text(text)
        trials.append(
            optuna.trial.create_trial(
                params={name: random.random() for name in space},
                distributions=space,
                value=random.random(),
                intermediate_values={epoch: random.random() for epoch in range(1, EPOCHS + 1)},
                user_attrs=noted | {"yard:dir": str(number)},
            )
        )
    filled.fill(f"sqlite:///{root}/studies.db", trials)


def measure(name, words, output):
    with output.open("wb") as file:
        process = subprocess.Popen([sys.executable, *words], stdout=file, cwd=output.parent)
        _, status, used = os.wait4(process.pid, 0)
    assert status == 0, name
    said = output.read_text().strip() if words[0] == "-c" else ""
    seconds, megabytes = used.ru_utime + used.ru_stime, used.ru_maxrss / 1024
    print(f"{seconds:5.1f} s {megabytes:5.0f} MiB  {name}  {said}", flush=True)


def main(most):
    for count in (most // 4, most):
        print(f"{count:,} trials")
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder)
            # In another process: a child's peak memory starts from its parent's.
            subprocess.run([sys.executable, __file__, str(count), folder], check=True)
            ours = OURS.format(rows=count * EPOCHS)
            measure("load_results", ["-c", TIMED.format(ours)], root / "out")
            measure("trials_dataframe", ["-c", TIMED.format(OPTUNAS)], root / "out")
            for words, file in (("export", "trials.csv"), ("enqueue --from trials.csv", "out")):
                measure(words, ["-m", "trialyard", *words.split(), "--dir", "."], root / file)


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 10_000
    fill(Path(sys.argv[2]), count) if sys.argv[2:] else main(count)
