import csv
import gzip
import struct

import numpy as np
import pytest
from yard import ROOT, wait_until

EXAMPLE = ROOT / "examples" / "fashion_mnist.py"


def write_images(folder, count=768):
    """In the data set's format. A bright row tells the class."""
    folder.mkdir()
    labels = (np.arange(count) % 10).astype(np.uint8)
    images = np.random.default_rng(0).integers(0, 64, (count, 28, 28), dtype=np.uint8)
    images[np.arange(count), 2 * labels + 4] = 255
    packed = gzip.compress(struct.pack(">4I", 0x803, count, 28, 28) + images.tobytes())
    (folder / "train-images-idx3-ubyte.gz").write_bytes(packed)
    (folder / "train-labels-idx1-ubyte").write_bytes(
        struct.pack(">2I", 0x801, count) + labels.tobytes()
    )


def test_it_learns_and_a_killed_trial_ends_as_if_undisturbed(yard):
    write_images(yard.dir / "images")

    def words(study):
        options = ("--direction=maximize", "--trials=1", "--seed=0", f"--study={study}")
        return ("run", EXAMPLE, *options, "--", "--data=images", "--epochs=12")

    def losses(study):
        with (yard.folder(yard.trials(study)[0]) / "epochs.csv").open() as file:
            return [(row["loss"], row["val_loss"]) for row in csv.DictReader(file)]

    yard(*words("calm"))
    victim = yard.start(*words("killed"))
    wait_until(lambda: any(trial.intermediate_values for trial in yard.trials("killed")))
    victim.kill()
    victim.wait()
    assert yard.trials("killed")[0].state.name == "RUNNING"
    yard(*words("killed"))

    assert losses("killed") == losses("calm")
    assert len(losses("killed")) == 12
    assert yard.study("killed").best_value == pytest.approx(1.0, abs=0.1)


def test_a_folder_without_the_images_is_one_message(yard):
    refused = yard("run", EXAMPLE, "--direction=maximize", "--", "--data=.", code=2)
    assert "has no train-images-idx3-ubyte.gz" in refused.err
    assert not yard.trials()
