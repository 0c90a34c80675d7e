"""Moves a model's tensors between the ranks, the native engine and checkpoints."""

import json
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from fullbore._native import BlockEngine
from fullbore.errors import UserError
from fullbore.modules.batches import as_bytes
from fullbore.modules.inventory import Inventory
from fullbore.modules.team import Team


def make_room_for_buffers(inventory: Inventory) -> None:
    """For those that a checkpoint will fill."""
    for name in inventory.persistent:
        if inventory[name].is_meta:
            inventory[name] = torch.zeros_like(inventory[name], device="cpu")


def share_buffers(inventory: Inventory, team: Team, device: torch.device, dtype: torch.dtype) -> None:
    """Every rank keeps all of them. Tables such as rotary frequencies keep their precision."""
    for name, ranks in _routes(inventory, inventory.buffers, [True] * len(inventory.buffers), team):
        follows_weights = inventory[name].is_floating_point() and name in inventory.persistent
        buffer = _own_or_empty(inventory[name], device, dtype if follows_weights else inventory[name].dtype)
        team.pass_on(buffer, ranks)
        inventory[name] = buffer


def load_weights(inventory: Inventory, names: Sequence[str], native: BlockEngine, team: Team) -> None:
    """Ranks that have drawn different random weights all start from the same."""
    for name, ranks in _routes(inventory, names, [native.holds(name) for name in names], team):
        if team.rank in ranks:
            weight = _own_or_empty(inventory[name], torch.device("cpu"), torch.float32)
            team.pass_on(weight, ranks)
            if native.holds(name):
                native.write(name, weight)
        inventory.release([name], inventory[name].dtype)


def _routes(
    inventory: Inventory, names: Sequence[str], wanted: list[bool], team: Team
) -> Iterator[tuple[str, list[int]]]:
    """For each tensor, the first rank that has its values, and then the others that want them."""
    own = torch.tensor([[not inventory[name].is_meta for name in names], wanted], dtype=torch.uint8)
    has, wants = team.all_gather(own).permute(1, 2, 0).tolist()
    for name, holders in zip(names, has, strict=True):
        if not any(holders):
            raise UserError(
                f"{name} has no values: it is on the meta device on all ranks, or an engine has taken it."
            )
    for name, holders, takers in zip(names, has, wants, strict=True):
        source = holders.index(1)
        yield name, [source, *(rank for rank, takes in enumerate(takers) if takes and rank != source)]


def _own_or_empty(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    if tensor.is_meta:
        return torch.empty(tensor.shape, dtype=dtype, device=device)
    return tensor.detach().to(device, dtype).contiguous()


def gather_buffers(inventory: Inventory, owners: Mapping[str, int], team: Team) -> dict[str, Tensor]:
    """Copies of the persistent ones. Those of rank 0 come from the ranks that update them."""
    copies = {}
    for name in inventory.persistent:
        copies[name] = inventory[name].to("cpu", copy=True, memory_format=torch.contiguous_format)
        if owners.get(name, 0) != 0:
            team.pass_on(copies[name], [owners[name], 0])
    return copies


def buffers_of_first_replica(
    inventory: Inventory, owners: Mapping[str, int], team: Team, replicas: int
) -> dict[str, Tensor]:
    """For this rank's blocks, in a replica other than the first."""
    copies = {}
    for name in inventory.persistent:
        if name not in owners:
            continue
        ranks = range(owners[name], owners[name] + replicas)
        if team.rank in ranks[1:]:
            copies[name] = torch.empty_like(inventory[name], memory_format=torch.contiguous_format)
        team.pass_on(copies.get(name, inventory[name]).contiguous(), ranks)
    return copies


def buffers_as_files(buffers: Mapping[str, Tensor]) -> dict[str, bytes]:
    listing = [[name, str(one.dtype).removeprefix("torch."), one.shape] for name, one in buffers.items()]
    return {
        "buffers.json": json.dumps(listing).encode(),
        "buffers.bin": b"".join(map(as_bytes, buffers.values())),
    }


def restore_buffers(inventory: Inventory, files: Mapping[str, bytes]) -> None:
    data = memoryview(files["buffers.bin"])
    saved = {}
    for name, dtype, shape in json.loads(files["buffers.json"]):
        saved[name] = torch.empty(shape, dtype=getattr(torch, dtype))
        memory = saved[name].view(-1).view(torch.uint8).numpy()
        memory[:], data = data[: memory.size], data[memory.size :]
    for name in inventory.persistent:
        if name not in saved or saved[name].shape != inventory[name].shape:
            raise UserError(f"the checkpoint has no buffer {name} of {list(inventory[name].shape)}.")
        inventory[name].copy_(saved[name])
