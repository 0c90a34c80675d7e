"""What a block's forward keeps for its backward goes to the engine, which may offload it."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from fullbore._native import Kept, Pass
from fullbore.errors import UserError
from fullbore.modules.inventory import Inventory
from fullbore.modules.script import Block


@dataclass
class _Saved:
    kept: Kept
    is_overwritten: bool = False


class Keeper:
    """Of one forward. Under hooks, torch does not notice that a saved tensor is overwritten, so this does."""

    def __init__(self, native: Pass, block: Block, inventory: Inventory) -> None:
        self._native = native
        self._block = block
        self._inventory = inventory
        self._watched: list[tuple[Tensor, int, _Saved | torch.autograd.graph.Node]] = []

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
                yield
            for tensor, version, reader in self._watched:
                if tensor._version == version:
                    continue
                # Only a backward that does run needs the tensor.
                if isinstance(reader, _Saved):
                    reader.is_overwritten = True
                else:
                    reader.register_prehook(self._refuse)
        finally:
            self._watched.clear()

    def require_own_hooks(self) -> None:
        """Whoever else saves tensors, or makes them again, counts on weights that stay where they are."""
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
        if hooks is not None and hooks[0] != self._pack:
            raise UserError(
                f"{self._block.name} uses torch.utils.checkpoint or saved_tensors_hooks. Give the engine "
                "recompute=True, or offload."
            )

    def for_layer(self, x: Tensor) -> Tensor:
        """The input of one of the engine's layers, as the layer may keep it."""
        return (
            x.clone(memory_format=torch.contiguous_format)
            if self._lies_in(x, self._block.buffers)
            else x.contiguous()
        )

    def watch(self, tensor: Tensor, reader: _Saved | torch.autograd.graph.Node) -> None:
        if not self._lies_in(tensor, self._block.parameters):  # The engine writes beside those at any time.
            self._watched.append((tensor, tensor._version, reader))

    def _pack(self, tensor: Tensor) -> _Saved:
        # The forward of a later microbatch may update a buffer before this one's backward.
        if self._lies_in(tensor, self._block.buffers):
            return _Saved(self._native.keep(tensor.detach().clone()))
        saved = _Saved(self._native.keep(tensor))
        self.watch(tensor, saved)
        return saved

    def _unpack(self, saved: _Saved) -> Tensor:
        if saved.is_overwritten:
            self._refuse()
        return saved.kept.get()

    def _lies_in(self, tensor: Tensor, names: Sequence[str]) -> bool:
        has_storage, is_alias = torch._C._has_storage, torch._C._is_alias_of  # type: ignore[attr-defined]
        held = (self._inventory[name] for name in names)
        return has_storage(tensor) and any(has_storage(one) and is_alias(tensor, one) for one in held)

    def _refuse(self, *_: Any) -> NoReturn:
        raise UserError(
            f"{self._block.name} changes a tensor in place that its backward needs, as `x += layer(x)` does. "
            "Write such an operation out of place."
        )
