"""Resuming Lightning's ``StochasticWeightAveraging``, which saves only a part of its state.

For a model with batch norms, it adds a last pass over the data that only gathers their statistics.
"""

from __future__ import annotations

from typing import Any

from .lightning_setup import package_of


def resume_averaging(trainer: Any, *, within_pass: bool) -> None:
    """Call it when the weights are loaded, and before the modules' flags are."""
    from torch.nn.modules.batchnorm import _BatchNorm

    model = trainer.lightning_module
    for callback in trainer.callbacks:
        if not isinstance(callback, package_of(trainer).callbacks.StochasticWeightAveraging):
            continue
        norms = [each for each in model.modules() if isinstance(each, _BatchNorm)]
        # It puts these back when the training ends, which may be at once.
        callback.momenta = {each: each.momentum for each in norms}
        callback._accumulate_grad_batches = trainer.accumulate_grad_batches  # noqa: SLF001
        if not within_pass:
            continue
        # This hook makes its scheduler, and knows not to average an epoch twice. In the last pass
        # it also clears the statistics, of which some have been gathered by now.
        gathered = [(b, name, each.clone()) for b in norms for name, each in b.named_buffers()]
        callback.on_train_epoch_start(trainer, model)
        for norm, name, values in gathered:
            norm.get_buffer(name).copy_(values)
