"""Each test here runs on the CPU, which exercises its logic, and on CUDA under `make test-gpu`."""

import os
from contextlib import closing

import pytest
import torch
from yard import Yard


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, tmp_path, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        (pytest.fail if os.environ.get("REQUIRE_GPU") else pytest.skip)("needs a CUDA device")
    monkeypatch.chdir(tmp_path)
    return request.param


@pytest.fixture
def yard(tmp_path, device):
    """The command, from this checkout. Its scripts find the device's type in DEVICE."""
    with closing(Yard(tmp_path)) as made:
        made.env["DEVICE"] = device
        made.env |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
        made.one_device = ["--gpus", "0" if device == "cuda" else "none"]
        yield made
