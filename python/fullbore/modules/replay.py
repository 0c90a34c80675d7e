"""The forward of one of the engine's blocks: its part of a script, on real tensors."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from fullbore._native import Pass
from fullbore.errors import UserError
from fullbore.modules.inventory import Inventory
from fullbore.modules.keeper import Keeper
from fullbore.modules.loss import Loss
from fullbore.modules.randomness import seeded
from fullbore.modules.script import Block, Script
from fullbore.modules.shortcuts import Shortcuts
from fullbore.modules.trace import Op, Value


class Replay:
    """Of one step. `scripts` are by the number of the microbatch."""

    def __init__(
        self,
        scripts: Mapping[int, Script],
        inventory: Inventory,
        loss: Loss,
        device: torch.device,
        recomputes: bool,
    ) -> None:
        self.microbatches = list(scripts)
        self._scripts = scripts
        self._inventory = inventory
        self._loss = loss
        self._device = device
        self._recomputes = recomputes
        self._earlier_buffers: dict[Block, dict[str, Tensor]] = {}

    def __call__(self, native: Pass, inputs: list[Tensor]) -> list[Tensor]:
        script = self._scripts[native.microbatch]
        block = script.blocks[native.block]
        stand_ins = [native.stand_in(place) for place in range(len(block.parameters))]
        tensors = dict(zip(block.inputs, inputs, strict=True))
        keeper = Keeper(native, block, self._inventory)
        with (
            self._inventory.replaced(dict(zip(block.parameters, stand_ins, strict=True))),
            self._buffers_change_once(block, script.is_filler),
            seeded(self._device, native.seed),
            keeper.keeping(),
            Shortcuts(native, stand_ins, keeper),
        ):
            for op in block.ops:
                tensors.update(zip(op.results, self._run(op, tensors, script.asked_sizes), strict=True))
            if block is not script.blocks[-1]:
                # As they would arrive from another rank. The layout decides what dropout drops.
                return [tensors[value].contiguous() for value in block.outputs]
            if script.share == 0:  # The mean of no terms is NaN.
                return [native.loss_term(torch.zeros((), device=self._device))]
            outputs = tree_unflatten(self._look_up(script.outputs, tensors), script.spec)
            return [native.loss_term(self._loss(outputs, script.targets) * script.share)]

    def _look_up(self, leaves: list[Any], tensors: Mapping[Value, Tensor]) -> list[Any]:
        return [
            (self._inventory[leaf.held] if leaf.held else tensors[leaf]) if isinstance(leaf, Value) else leaf
            for leaf in leaves
        ]

    def _run(self, op: Op, tensors: Mapping[Value, Tensor], sizes_matter: bool) -> list[Tensor]:
        leaves = self._look_up(op.leaves, tensors)
        # Another block, a send or a recomputation may still need what the op would overwrite.
        changed = [
            leaves[place] for place in op.outcome.changed if not getattr(op.leaves[place], "held", None)
        ]
        copies = {id(tensor): tensor.clone() for tensor in changed}
        leaves = [copies.get(id(leaf), leaf) for leaf in leaves]
        args, kwargs = tree_unflatten(leaves, op.spec)
        autocast = torch.autocast(self._device.type, op.autocast) if op.autocast else contextlib.nullcontext()
        with torch.set_grad_enabled(op.with_gradient), autocast:
            result = op.function(*args, **kwargs)
        return _tensors_of(result, op, sizes_matter) + [leaves[place] for place in op.outcome.changed]

    @contextlib.contextmanager
    def _buffers_change_once(self, block: Block, is_filler: bool) -> Iterator[None]:
        """A recomputation works on copies of the buffers as they were, and so does a filler."""
        if not (self._recomputes or is_filler):
            yield
            return
        copies = {name: self._inventory[name].clone() for name in block.buffers}
        if is_filler or block in self._earlier_buffers:
            with self._inventory.replaced(copies | self._earlier_buffers.pop(block, {})):
                yield
            return
        yield
        self._earlier_buffers[block] = {
            name: copy for name, copy in copies.items() if not torch.equal(copy, self._inventory[name])
        }


def _tensors_of(result: Any, op: Op, sizes_matter: bool) -> list[Tensor]:
    """The other ranks have gone by the rehearsal, so it must have been right."""

    def gist(leaves: list[Any]) -> list[Any]:
        return [
            (f"a tensor of {list(leaf.shape)}" if sizes_matter else "a tensor")
            if isinstance(leaf, Tensor)
            else leaf
            for leaf in leaves
        ]

    leaves, spec = tree_flatten(result)
    if spec != op.outcome.spec or gist(leaves) != gist(op.outcome.leaves):
        raise UserError(
            f"{op.name} returned {tree_unflatten(gist(leaves), spec)}, where the forward had been told of "
            f"{tree_unflatten(gist(op.outcome.leaves), op.outcome.spec)}. Return what depends on the data "
            "as a tensor, and ask for sizes that depend on it only inside blocks."
        )
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if any(tensor.is_meta for tensor in tensors):
        raise UserError(
            f"{op.name} uses a parameter that is not its own. Make it an attribute, or pass it in."
        )
    return tensors
