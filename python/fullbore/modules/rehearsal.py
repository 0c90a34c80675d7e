"""Finds out what a call would return, and at what cost, without its weights or its data."""

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

from fullbore.errors import UserError
from fullbore.modules import causal_lm
from fullbore.modules.costs import Cost, Meter
from fullbore.modules.randomness import seeded

META = torch.device("meta")
_PLAIN = (type(None), int, float, complex, str, bytes, slice, enum.Enum, torch.dtype, torch.Size)
_MOST_REMEMBERED = 1 << 14


@dataclass(frozen=True)
class Outcome:
    leaves: list[Any]  # Of the result. Its tensors are on the meta device.
    spec: TreeSpec
    changed: list[int]  # The leaves of the arguments that the call changes in place.
    cost: Cost
    on_zeros: bool = False  # The call needs values, so another batch may give other sizes.


def hollow(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=META)


def check_plain(leaves: Sequence[Any], name: str) -> None:
    for leaf in leaves:
        if not isinstance(leaf, (Tensor, *_PLAIN)):
            raise UserError(
                f"{name} returns a {type(leaf).__name__}. Only tensors, numbers and strings can pass between "
                "blocks, in tuples, lists and dicts."
            )


class Rehearsals:
    """Arguments come as the leaves of (args, kwargs), with a meta tensor for each handle."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._remembered: dict[Hashable, Outcome] = {}

    def of_function(self, function: Callable[..., Any], leaves: list[Any], spec: TreeSpec) -> Outcome:
        """On the handles themselves, so that a view of one is known to be a view."""
        return self._rehearse(lambda device: _run(function, [_moved(leaf, device) for leaf in leaves], spec))

    def of_block(self, block: nn.Module, name: str, leaves: list[Any], spec: TreeSpec) -> Outcome:
        def attempt(device: torch.device) -> Outcome:
            own = [_moved(leaf, device).clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            with _disguised(block, device, self._dtype):
                versions = [(key, one, one._version) for key, one in block.named_parameters()]
                outcome = _run(block, own, spec, name)
            if written := [key for key, one, version in versions if one._version != version]:
                raise UserError(f"{name} writes to its parameter {written[0]}. Only the optimizer may.")
            return outcome

        key = causal_lm.kind_of(block), block.training, repr(spec), *map(_signature, leaves)
        if key not in self._remembered:
            if len(self._remembered) == _MOST_REMEMBERED:
                self._remembered.clear()
            self._remembered[key] = self._rehearse(attempt)
        outcome = self._remembered[key]
        check_plain(outcome.leaves, name)
        return _with_new_tensors(outcome)

    def _rehearse(self, attempt: Callable[[torch.device], Outcome]) -> Outcome:
        with contextlib.suppress(Exception):  # A mistake shows again below, with a better message.
            outcome = attempt(META)
            if all(leaf.is_meta for leaf in outcome.leaves if isinstance(leaf, Tensor)):
                return outcome
        with seeded(self._device, 0):
            return dataclasses.replace(_with_new_tensors(attempt(self._device)), on_zeros=True)


def _run(function: Callable[..., Any], leaves: list[Any], spec: TreeSpec, block: str = "") -> Outcome:
    versions = {place: leaf._version for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    args, kwargs = tree_unflatten(leaves, spec)
    contents = [(argument, _identities(argument)) for argument in (*args, *kwargs.values()) if block]
    with torch.no_grad(), Meter() as meter:
        result = function(*args, **kwargs)
    for argument, before in contents:
        if _identities(argument) != before and not _contains(result, argument):
            raise UserError(
                f"{block} changes a {type(argument).__name__} that it is given, so it must return it."
            )
    changed = [place for place, version in versions.items() if leaves[place]._version != version]
    return Outcome(*tree_flatten(result), changed, meter.cost)


def _identities(tree: Any) -> list[int]:
    return [id(leaf) for leaf in tree_leaves(tree)]


def _contains(tree: Any, part: Any) -> bool:
    return any(leaf is part for leaf in tree_leaves(tree, is_leaf=lambda node: node is part))


def _moved(leaf: Any, device: torch.device) -> Any:
    """What has no values gets zeros."""
    if isinstance(leaf, torch.device) and device == META:
        return META
    if not isinstance(leaf, Tensor):
        return leaf
    if device == META:
        return leaf if leaf.is_meta else hollow(leaf)
    return torch.zeros(leaf.shape, dtype=leaf.dtype, device=device) if leaf.is_meta else leaf.clone()


def _with_new_tensors(outcome: Outcome) -> Outcome:
    leaves = [hollow(leaf) if isinstance(leaf, Tensor) else leaf for leaf in outcome.leaves]
    return dataclasses.replace(outcome, leaves=leaves)


def _signature(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    kind = type(leaf).__qualname__
    return kind, leaf if isinstance(leaf, Hashable) and not isinstance(leaf, slice) else repr(leaf)


@contextlib.contextmanager
def _disguised(block: nn.Module, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Gives the block dummy tensors, and afterwards undoes what it has assigned to itself."""
    attributes = [(vars(module), vars(module).copy()) for module in block.modules()]
    try:
        for own, before in attributes:
            # A block that installs hooks on first use notes so in an attribute, and both must be undone.
            own |= {hooks: before[hooks].copy() for hooks in ("_forward_pre_hooks", "_forward_hooks")}
            own["_buffers"] = {key: _moved(buffer, device) for key, buffer in before["_buffers"].items()}
            own["_parameters"] = {
                key: None if parameter is None else _moved(hollow(parameter, dtype), device)
                for key, parameter in before["_parameters"].items()
            }
        yield
    finally:
        for own, before in attributes:
            own.clear()
            own.update(before)
