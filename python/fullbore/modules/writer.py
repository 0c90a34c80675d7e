"""Turns a model and a microbatch into a script."""

import torch
from torch import nn
from torch.utils._pytree import tree_flatten

from fullbore.modules import blocks, causal_lm
from fullbore.modules.batches import Microbatch
from fullbore.modules.inventory import Inventory
from fullbore.modules.loss import Census, Loss
from fullbore.modules.randomness import seeded
from fullbore.modules.rehearsal import Rehearsals, check_plain
from fullbore.modules.script import Script, cut
from fullbore.modules.trace import Trace


class Writer:
    def __init__(
        self, model: nn.Module, inventory: Inventory, loss: Loss, device: torch.device, dtype: torch.dtype
    ) -> None:
        causal_lm.check(model)
        self._model = model
        self._inventory = inventory
        self._loss = loss
        self._device = device
        self._dtype = dtype
        self._blocks = blocks.find_blocks(model)
        self._rehearsals = Rehearsals(device, dtype)

    def write(self, microbatch: Microbatch, seed: int) -> Script:
        """With the same seed, all ranks of a pipeline come to the same script."""
        inputs, targets, samples = microbatch
        trace = Trace(self._inventory, self._rehearsals, self._device, self._dtype)
        census = Census(trace)
        with seeded(self._device, seed):
            with trace.following(self._blocks):
                outputs = blocks.call(self._model, inputs)
            leaves, spec = tree_flatten(outputs)
            check_plain(leaves, "the model")
            leaves = trace.resolve(leaves)
            self._loss.check(outputs, targets)
            with trace:
                count = self._loss.count(census, inputs, outputs, targets, samples) if samples else 0
        chain = cut(trace.ops, leaves, self._inventory)
        return Script(chain, leaves, spec, targets, trace.asked_sizes, count, is_filler=samples == 0)
