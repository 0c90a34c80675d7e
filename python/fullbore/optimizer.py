"""The engine's optimizer alone, for any PyTorch model. docs/optimizer.md describes it."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fullbore._native import TILE, step_adamw
from fullbore.errors import UserError

_FORMAT_VERSION = 1  # Users store states. It covers _planes, the kernels' codes, and the fingerprints.
_WEIGHT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
_MOMENT_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "8bit": torch.uint8}

_Group = Mapping[str, Any]
_State = dict[str, Any]
_Loss = TypeVar("_Loss")


class AdamW(torch.optim.Optimizer):
    """AdamW on an exact fp32 master of each weight, of which a bf16 weight is itself the upper half.

    The arguments and their defaults are those of `torch.optim.AdamW`, and `moments` says how the two moments
    are stored. A parameter group may set any of them. Parameters are bf16, fp16 or fp32.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        moments: Literal["fp32", "bf16", "8bit"] = "fp32",
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "moments": moments}
        # Tools that rebuild a state_dict keep what is in its groups, and drop other keys.
        super().__init__(params, options | {"format_version": _FORMAT_VERSION})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check_options(self.defaults | param_group)
        super().add_param_group(param_group)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], _Loss]) -> _Loss: ...
    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:
        """Updates the parameters that have a gradient. Returns what `closure` does, which runs first."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        due = [member for member in _members(self.param_groups) if member[2].grad is not None]
        for name, group, parameter in due:  # First all the checks, so that a refused step changes nothing.
            _check_parameter(name, parameter)
            _check_state(name, self.state.get(parameter, {}), parameter, group)
        for _, group, parameter in due:
            self._update(parameter, group)
        return loss

    def _update(self, parameter: Any, group: _Group) -> None:
        state = self.state[parameter]
        planes = _planes(parameter, group)
        if not state:
            state |= {"step": 0, "shape": tuple(parameter.shape)}
            state |= {key: parameter.new_zeros(shape, dtype=dtype) for key, (shape, dtype) in planes.items()}
        state["step"] += 1
        step_adamw(
            parameter.detach(),
            parameter.grad.detach(),
            {key: state[key] for key in planes},
            number=state["step"],
            lr=float(group["lr"]),
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            eps=float(group["eps"]),
            weight_decay=float(group["weight_decay"]),
        )
        torch.autograd.graph.increment_version(parameter)  # So that a graph which saved it refuses to run.

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies a state exactly, before or after the model's weights are loaded."""
        states: dict[Tensor, _State] = {}

        def set_aside(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            states.update(self._match(saved))
            return saved | {"state": {}}

        def put_in(_: object) -> None:
            self.state.update((key, _copy_to(key.device, state)) for key, state in states.items())

        # torch would cast each tensor to its parameter's type. So they go around it, inside the user's hooks.
        with (
            self.register_load_state_dict_pre_hook(set_aside),
            self.register_load_state_dict_post_hook(put_in, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _match(self, saved: dict[str, Any]) -> Iterator[tuple[Tensor, _State]]:
        """Each parameter with its saved state, once that is known to fit."""
        for group in saved["param_groups"]:
            _check_format(group)
            _check_options(group)
        theirs, ours = ([len(g["params"]) for g in gs] for gs in (saved["param_groups"], self.param_groups))
        if theirs != ours:
            raise UserError(f"the state has groups of {theirs} parameters, and the optimizer of {ours}.")
        pairs = zip(_members(self.param_groups), _members(saved["param_groups"]), strict=True)
        for (name, _, parameter), (_, group, key) in pairs:
            if state := saved["state"].get(key):
                _check_state(name, state, parameter, group)
                yield parameter, state


def _members(groups: list[dict[str, Any]]) -> Iterator[tuple[str, _Group, Any]]:
    """Each parameter, after its name for messages and its group."""
    for number, group in enumerate(groups):
        names = group.get("param_names")
        for index, parameter in enumerate(group["params"]):
            yield names[index] if names else f"parameter {index} of group {number}", group, parameter


def _planes(parameter: Tensor, group: _Group) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and type of each tensor of a state. Zeros are a state with no history."""
    tiles = math.ceil(parameter.numel() / TILE)
    by_element, by_tile = (tiles, TILE), (tiles,)
    planes: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
    for moment in ("first", "second"):
        planes[moment] = by_element, _MOMENT_TYPES[group["moments"]]
        if group["moments"] == "8bit":
            planes[f"{moment}_scales"] = by_tile, torch.float32
    if parameter.dtype == torch.bfloat16:
        planes |= {"remainder": (by_element, torch.int16), "fingerprints": (by_tile, torch.int64)}
    elif parameter.dtype == torch.float16:
        planes |= {"master": (by_element, torch.float32), "fingerprints": (by_tile, torch.int64)}
    return planes


def _copy_to(device: torch.device, state: _State) -> _State:
    return {
        key: value.to(device, copy=True) if isinstance(value, Tensor) else value
        for key, value in state.items()
    }


def _check_options(group: _Group) -> None:
    for key in ("lr", "eps", "weight_decay"):
        if not 0 <= group[key] < math.inf:
            raise UserError(f"{key} is {group[key]}, and must be finite and not negative.")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise UserError(f"betas is {group['betas']}, and must be two numbers from 0 to below 1.")
    if group["moments"] not in _MOMENT_TYPES:
        raise UserError(f"moments is {group['moments']!r}, and must be one of {', '.join(_MOMENT_TYPES)}.")
    for key in ("amsgrad", "maximize", "capturable", "differentiable"):
        if group.get(key):
            raise UserError(f"fullbore.AdamW has no {key}.")


def _check_format(group: _Group) -> None:
    if "format_version" not in group:
        raise UserError("the state is not one of fullbore.AdamW, which cannot load another optimizer's.")
    if group["format_version"] != _FORMAT_VERSION:
        raise UserError(
            f"the state has format {group['format_version']}, and this release of Fullbore reads format "
            f"{_FORMAT_VERSION}. Install the release that saved it, or a later one."
        )


def _check_parameter(name: str, parameter: Any) -> None:
    if parameter.dtype not in _WEIGHT_TYPES:
        raise UserError(f"{name} is {parameter.dtype}, and must be bf16, fp16 or fp32.")
    if parameter.grad.layout != torch.strided:
        raise UserError(f"{name} has a sparse gradient, and fullbore.AdamW takes only dense ones.")
    if type(parameter).__torch_dispatch__ is not Tensor.__torch_dispatch__:  # It may have no memory to write.
        raise UserError(f"{name} is a {type(parameter).__name__}, and must be a plain tensor.")


def _check_state(name: str, state: _State, parameter: Tensor, group: _Group) -> None:
    if not state:
        return
    if tuple(state["shape"]) != parameter.shape:
        raise UserError(
            f"{name} has the shape {list(parameter.shape)}, and its state {list(state['shape'])}."
        )
    planes = {key: (value.shape, value.dtype) for key, value in state.items() if isinstance(value, Tensor)}
    if planes != _planes(parameter, group):
        raise UserError(
            f"the state of {name} is not one for {parameter.dtype} weights with {group['moments']} moments. "
            "Neither can change once a parameter has a state."
        )
