"""Hands a module's linear layers and embeddings to the engine's own, whose weight gradients can wait."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fullbore._native import Pass
from fullbore.errors import UserError
from fullbore.modules.keeper import Keeper

_BACKWARDS = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


class Shortcuts(TorchFunctionMode):
    """A call that is in any way unusual, or wrong, is left to torch."""

    def __init__(self, native: Pass, stand_ins: Sequence[Tensor], keeper: Keeper) -> None:
        super().__init__()
        self._native = native
        self._keeper = keeper
        self._places = {id(tensor): place for place, tensor in enumerate(stand_ins)}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _BACKWARDS:  # It would queue weight gradients that are not the loss's.
            raise UserError("the forward runs a backward of its own, which the engine cannot do.")
        if any(id(given) in self._places for given in (*args, *kwargs.values())):
            self._keeper.require_own_hooks()
        if func in (functional.embedding, functional.embedding_bag):
            kwargs = kwargs | {"sparse": False}  # The engine's gradients are dense.
        if (shortcut := _SHORTCUTS.get(func)) and (result := shortcut(self, *args, **kwargs)) is not None:
            return result
        return func(*args, **kwargs)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if not self._is_layer(input, weight, bias, inputs_along=1):
            return None
        return self._apply(self._native.linear, input, weight, bias)

    def _addmm(self, input: Tensor, mat1: Tensor, mat2: Tensor, **unusual: Any) -> Tensor | None:
        """As in the Conv1D of transformers."""
        if unusual or mat1.dim() != 2 or not self._is_layer(mat1, mat2, input, inputs_along=0):
            return None
        return self._apply(self._native.transposed_linear, mat1, mat2, input)

    def _embedding(self, input: Tensor, weight: Tensor, **options: Any) -> Tensor | None:
        if id(weight) not in self._places or options["max_norm"] or options["scale_grad_by_freq"]:
            return None
        ids, rows, padding = input.cpu(), len(weight), options["padding_idx"]
        if (
            weight.dim() != 2
            or ids.dim() == 0
            or ids.numel() == 0
            or ids.dtype not in (torch.int32, torch.int64)
        ):
            return None
        if ids.min() < 0 or ids.max() >= rows:
            return None
        return self._native.embed(
            ids.long(), self._places[id(weight)], -1 if padding is None else padding % rows
        )

    def _apply(self, layer: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = self._keeper.for_layer(x)
        result = layer(x, self._places[id(weight)], self._places.get(id(bias)))
        if weight.requires_grad and result.grad_fn is not None:
            self._keeper.watch(x, result.grad_fn)
        return result

    def _is_layer(self, x: Tensor, weight: Tensor, bias: Tensor | None, inputs_along: int) -> bool:
        if id(weight) not in self._places or weight.dim() != 2 or weight.numel() == 0:
            return False
        return (
            (bias is None or (id(bias) in self._places and bias.shape == (weight.shape[1 - inputs_along],)))
            and type(x) is Tensor
            and (x.layout, x.is_nested, x.dtype, x.device)
            == (torch.strided, False, weight.dtype, weight.device)
            and x.dim() >= 2
            and x.numel() > 0
            and x.shape[-1] == weight.shape[inputs_along]
            and not torch.is_autocast_enabled(x.device.type)
        )


_SHORTCUTS: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
    functional.linear: Shortcuts._linear,
    torch.addmm: Shortcuts._addmm,
    functional.embedding: Shortcuts._embedding,
}
