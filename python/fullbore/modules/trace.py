"""Runs a model's forward on handles, and writes down what it does with them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from fullbore.errors import UserError
from fullbore.modules.inventory import Inventory
from fullbore.modules.rehearsal import Outcome, Rehearsals, hollow

ADVICE = (
    "Move that code into a block: a module that is placed, or is in a Sequential or ModuleList. "
    "fullbore.placed(model, 0) makes the whole model one."
)
_STORED = f"the forward uses a tensor that a block or a hook has stored, and not returned. {ADVICE}"
_WHEREABOUTS = ("device", "is_cpu", "is_cuda", "is_meta")


@dataclass(eq=False)
class Value:
    """A tensor that exists only where it is replayed. Nothing changes one, unless the model holds it."""

    example: Tensor  # On the meta device.
    held: str | None = None  # Its name, if it is a parameter or a buffer.


@dataclass(eq=False)
class Op:
    """A call of a block, or of one of torch's functions in between."""

    function: Callable[..., Any]
    name: str
    leaves: list[Any]  # Of (args, kwargs): values and constants.
    spec: TreeSpec
    outcome: Outcome
    results: list[Value]  # For the result's tensors, and then for the arguments that it changes.
    with_gradient: bool
    autocast: torch.dtype | None


class _Meaning(NamedTuple):
    tensor: Tensor  # So that its id is not used again.
    value: Value
    version: int  # Of the example. A change through a view raises it.


class Trace(TorchFunctionMode):
    """What depends on the inputs alone is computed for real, and enters the ops as constants."""

    def __init__(
        self, inventory: Inventory, rehearsals: Rehearsals, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.asked_sizes = False
        self.watch: Callable[[Any, Any, Any], None] = lambda func, args, kwargs: None
        self._inventory = inventory
        self._rehearsals = rehearsals
        self._dtype = dtype
        self._on_device = torch.empty(0, device=device)
        self._held = {name: inventory[name] for name in (*inventory.parameters, *inventory.persistent)}
        self._names = {id(tensor): name for name, tensor in self._held.items()}
        self._meanings: dict[int, _Meaning] = {}
        self._constants: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        self._paused = False

    @contextlib.contextmanager
    def following(self, blocks: Mapping[nn.Module, str]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for block, name in blocks.items():
                # Where Module.compile() steps in, ahead of the hooks, which belong to the block.
                stack.callback(setattr, block, "_compiled_call_impl", block._compiled_call_impl)
                block._compiled_call_impl = functools.partial(self._call_block, block, name)
            stack.callback(self._undo_assignments)
            stack.enter_context(self)
            yield
        # This finds one that was changed through a view, and not read again.
        self.resolve([tensor for tensor in self._held.values() if id(tensor) in self._meanings])

    def resolve(self, leaves: Sequence[Any]) -> list[Any]:
        """As an op keeps them."""
        return [self._resolve(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def is_handle(self, leaf: Any) -> bool:
        return id(leaf) in self._meanings or id(leaf) in self._names

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        self.watch(func, args, kwargs)
        leaves, spec = tree_flatten((args, kwargs))
        if not any(map(self.is_handle, leaves)):
            if any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in leaves):
                raise UserError(_STORED)
            return func(*args, **kwargs)
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__  # type: ignore[attr-defined]
        if name in _WHEREABOUTS:
            return func(self._on_device)

        resolved = self.resolve(leaves)
        outcome = self._rehearsals.of_function(func, _examples(resolved), spec)
        if outcome.changed or any(isinstance(leaf, Tensor) for leaf in outcome.leaves):
            return self._record(func, name, leaves, resolved, spec, outcome)
        if outcome.on_zeros:
            raise UserError(f"the forward reads a tensor's values with `{name}`, outside any block. {ADVICE}")
        self.asked_sizes |= name != "dtype"
        return tree_unflatten(outcome.leaves, outcome.spec)

    def _call_block(self, block: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if self._paused:
            return block._call_impl(*args, **kwargs)
        self._paused = True
        try:
            leaves, spec = tree_flatten((args, kwargs))
            resolved = self.resolve(leaves)
            outcome = self._rehearsals.of_block(block, name, _examples(resolved), spec)
            self.asked_sizes |= any(isinstance(leaf, int) for leaf in outcome.leaves)
            return self._record(block, name, leaves, resolved, spec, outcome)
        finally:
            self._paused = False

    def _record(
        self,
        function: Callable[..., Any],
        name: str,
        leaves: list[Any],
        resolved: list[Any],
        spec: TreeSpec,
        outcome: Outcome,
    ) -> Any:
        if not torch._C._is_fwd_grad_enabled():  # Which is how it is inside an autograd.Function.
            raise UserError(f"the forward applies an autograd.Function outside any block. {ADVICE}")
        changed = [(leaves[place], resolved[place]) for place in outcome.changed]
        afterwards = [self._change(tensor, before) for tensor, before in changed]
        # An operation in place returns its argument.
        originals = {id(old.example): tensor for tensor, old in changed if isinstance(old, Value)}

        returned, results = [], []
        for leaf in outcome.leaves:
            if isinstance(leaf, Tensor):
                results.append(Value(leaf.detach()))
                leaf = originals.get(id(leaf), self._define(results[-1].example, results[-1]))
            returned.append(leaf)

        kind = self._on_device.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self.ops.append(
            Op(
                function,
                name,
                resolved,
                spec,
                outcome,
                results + afterwards,
                torch.is_grad_enabled(),
                autocast,
            )
        )
        return tree_unflatten(returned, outcome.spec)

    def _change(self, tensor: Tensor, before: Value | Tensor) -> Value:
        """From now on the tensor means a new value."""
        if isinstance(before, Value) and before.held in self._inventory.parameter_set:
            raise UserError(f"the forward writes to the parameter {before.held}. Only the optimizer may.")
        after = Value(before.example, before.held) if isinstance(before, Value) else Value(hollow(before))
        torch.autograd.graph.increment_version(after.example)
        self._define(tensor, after)
        return after

    def _define(self, tensor: Tensor, value: Value) -> Tensor:
        self._meanings[id(tensor)] = _Meaning(tensor, value, value.example._version)
        return tensor

    def _resolve(self, tensor: Tensor) -> Value | Tensor:
        if not self.is_handle(tensor):
            return self._constant(tensor)
        if id(tensor) not in self._meanings:
            name = self._names[id(tensor)]
            dtype = self._dtype if name in self._inventory.parameter_set else tensor.dtype
            self._define(tensor, Value(hollow(tensor, dtype), name))
        _, value, version = self._meanings[id(tensor)]
        if value.example._version != version:
            raise UserError(f"the forward changes a tensor through a view of it, outside any block. {ADVICE}")
        return value

    def _constant(self, tensor: Tensor) -> Tensor:
        """A copy, since the forward may go on to change the tensor."""
        if tensor.is_meta or tensor.grad_fn is not None:
            raise UserError(_STORED)
        if tensor.requires_grad:
            raise UserError(
                "the forward uses a tensor that needs a gradient and is no parameter of the model."
            )
        key = id(tensor), tensor._version
        if key not in self._constants:
            self._constants[key] = tensor, tensor.clone()
        return self._constants[key][1]

    def _undo_assignments(self) -> None:
        for name, tensor in self._held.items():
            if self._inventory[name] is not tensor:
                self._inventory[name] = tensor
                raise UserError(f"the forward assigns to {name}, outside any block. {ADVICE}")


def _examples(resolved: list[Any]) -> list[Any]:
    return [leaf.example if isinstance(leaf, Value) else leaf for leaf in resolved]
