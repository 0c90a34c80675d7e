"""Cuts a trace into the engine's blocks, and finds what must pass between them."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.utils._pytree import TreeSpec

from fullbore.modules import blocks, costs
from fullbore.modules.inventory import Inventory
from fullbore.modules.trace import Op, Value

Outline = dict[str, Any]  # What the engine knows of a block, as JSON.


@dataclass(eq=False)
class Block:
    """One call of a module that has state or is placed, and the ops around it."""

    name: str
    ops: list[Op]
    rank: int | None = None
    parameters: list[str] = field(default_factory=list)
    buffers: list[str] = field(default_factory=list)
    skips: list[list[int]] = field(default_factory=list)  # Each is a later block and a count of tensors.
    inputs: list[Value] = field(default_factory=list)  # These two are in the order that nn::Skips gives.
    outputs: list[Value] = field(default_factory=list)

    def outline(self) -> Outline:
        """All of it that must be the same for every microbatch."""
        return {
            "name": self.name,
            "parameters": self.parameters,
            "buffers": self.buffers,
            "skips": self.skips,
        }


@dataclass
class Script:
    """What the blocks do on one microbatch. The last one goes on to the loss."""

    blocks: list[Block]
    outputs: list[Any]  # The leaves of what the model returns.
    spec: TreeSpec
    targets: Any
    asked_sizes: bool
    count: float = 0  # Of the terms in its loss.
    share: float = 0  # Of the step's loss.
    is_filler: bool = False

    def plan(self) -> list[Outline]:
        work = [[op.outcome.cost for op in block.ops] for block in self.blocks]
        work[-1].append(costs.of_elements(sum(value.example.numel() for value in _values(self.outputs))))
        return [
            block.outline() | {"rank": block.rank, "cost": costs.total(own)}
            for block, own in zip(self.blocks, work, strict=True)
        ]

    def follows(self, plan: list[Outline]) -> bool:
        return len(plan) == len(self.blocks) and all(
            outline | block.outline() == outline for block, outline in zip(self.blocks, plan, strict=True)
        )


def cut(ops: list[Op], outputs: list[Any], inventory: Inventory) -> list[Block]:
    chain = _group(ops, inventory)
    reads = [[value for op in block.ops for value in _values(op.leaves)] for block in chain]
    reads[-1] += _values(outputs)
    for block, values in zip(chain, reads, strict=True):
        modules = [op.function for op in block.ops if isinstance(op.function, nn.Module)]
        held = [name for module in modules for name in inventory.names_in(module)]
        for name in dict.fromkeys(held + [value.held for value in values if value.held]):
            (block.parameters if name in inventory.parameter_set else block.buffers).append(name)
    _connect(chain, reads)
    return chain


def _group(ops: list[Op], inventory: Inventory) -> list[Block]:
    """An op stays with the latest block if all that it reads is there, and else goes with the next."""
    chain: list[Block] = []
    waiting: list[Op] = []
    at_hand: set[Value] = set()
    for op in ops:
        module = op.function if isinstance(op.function, nn.Module) else None
        reads = _values(op.leaves)
        if module is not None and (blocks.rank_of(module) is not None or inventory.names_in(module)):
            chain.append(Block(op.name, [*waiting, op], blocks.rank_of(module)))
            at_hand = {value for own in chain[-1].ops for value in own.results}
            waiting = []
        elif reads and all(value in at_hand and not value.held for value in reads):
            chain[-1].ops.append(op)
            at_hand.update(op.results)
        else:
            waiting.append(op)
    chain = chain or [Block("the model", [])]
    chain[-1].ops += waiting
    return chain


def _connect(chain: list[Block], reads: list[list[Value]]) -> None:
    maker = {value: number for number, block in enumerate(chain) for op in block.ops for value in op.results}
    messages: dict[tuple[int, int], list[Value]] = {}
    for reader, values in enumerate(reads):
        for value in dict.fromkeys(values):
            if not value.held and maker[value] != reader:
                messages.setdefault((maker[value], reader), []).append(value)

    for (source, reader), values in sorted(messages.items()):
        if reader == source + 1:
            continue
        chain[source].skips.append([reader, len(values)])
        chain[source].outputs += values
        chain[reader].inputs += values
    for source in range(len(chain) - 1):
        values = messages.get((source, source + 1), [])
        chain[source].outputs += values
        chain[source + 1].inputs[:0] = values


def _values(leaves: list[Any]) -> list[Value]:
    return [leaf for leaf in leaves if isinstance(leaf, Value)]
