import gzip
import struct

import numpy as np
import pytest
from yard import ROOT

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


def test_it_learns(yard):
    write_images(yard.dir / "images")
    options = ("--direction=maximize", "--trials=1", "--seed=0")
    yard("run", EXAMPLE, *options, "--", "--data=images", "--epochs=8")
    assert len(yard.trials()[0].intermediate_values) == 8
    assert yard.study().best_value == pytest.approx(1.0, abs=0.1)


def test_a_folder_without_the_images_is_one_message(yard):
    refused = yard("run", EXAMPLE, "--direction=maximize", "--", "--data=.", code=2)
    assert "has no train-images-idx3-ubyte.gz" in refused.err
    assert not yard.trials()
