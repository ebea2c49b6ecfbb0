import random
import subprocess
import sys
import tempfile

import numpy as np
import pytest
import torch

from trialyard import set_seed
from trialyard.trials.result import corrupts_cuda_context, is_out_of_memory
from trialyard.trials.seeding import seed_trial, trial_seed


def test_set_seed_repeats_all_three_generators(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)

    def draws(seed):
        set_seed(seed)
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert draws(1) == draws(1)
    assert all(a != b for a, b in zip(draws(1), draws(2), strict=True))
    assert torch.backends.cudnn.deterministic


def test_neighbouring_studies_share_no_trial_seed():
    assert len({trial_seed(study, number) for study in range(10) for number in range(100)}) == 1000


@pytest.mark.slow
def test_seeding_waits_for_torch_and_the_package_imports_nothing_heavy():
    script = """
import importlib.util, sys
import trialyard.trials.supervised.train, trialyard.observers
assert not {"torch", "tensorboard", "rich", "pynvml"} & set(sys.modules)
from trialyard.trials.seeding import seed_trial
seed_trial(5)
seed_trial(7)
importlib.util.find_spec("torch")
assert "torch" not in sys.modules
import torch
print(torch.rand(1).item())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert float(printed) == torch.rand(1, generator=torch.Generator().manual_seed(7)).item()


def test_the_host_allocator_is_recognised_also_as_a_cause():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    wrapper = ValueError("could not build the model")
    wrapper.__cause__ = caught.value
    assert is_out_of_memory(caught.value)
    assert is_out_of_memory(wrapper)


@pytest.mark.parametrize(
    ("error", "out_of_memory", "spoils"),
    [
        (MemoryError(), True, False),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), True, False),
        (RuntimeError("Triton Error [CUDA]: out of memory"), True, True),
        (RuntimeError("Triton Error [CUDA]: misaligned address"), False, True),
        (RuntimeError("NCCL error in: a.cpp\nCuda failure 2 'out of memory'"), True, True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling create"), True, True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"), True, False),
        (RuntimeError("CUDA error: device-side assert triggered"), False, True),
        (type("AcceleratorError", (RuntimeError,), {})("anything"), False, True),
        (RuntimeError("shapes cannot be multiplied"), False, False),
        (KeyError("CUDA out of memory"), False, False),
    ],
)
def test_failures_are_told_apart(error, out_of_memory, spoils):
    assert (is_out_of_memory(error), corrupts_cuda_context(error)) == (out_of_memory, spoils)


def unseeded_draws(_=None):
    generators = np.random.default_rng(), np.random.RandomState(), random.Random()
    return [each.random() for each in generators]


def test_generators_without_a_seed_follow_from_the_trials():
    def draws(seed):
        seed_trial(seed)
        tempfile._RandomNameSequence().rng.random()
        return unseeded_draws() + unseeded_draws()

    assert draws(1) == draws(1)
    assert len({*draws(1), *draws(2)}) == 12


def test_they_differ_between_a_loaders_workers_and_passes():
    def draws():
        seed_trial(1)
        loader = torch.utils.data.DataLoader(range(2), num_workers=2, collate_fn=unseeded_draws)
        return [value for _ in range(2) for batch in loader for value in batch]

    first = draws()
    assert (len(set(first)), draws()) == (12, first)
