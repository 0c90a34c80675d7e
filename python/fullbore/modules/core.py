"""The native engine. It is built from a *plan* of the blocks, which the first batch or a checkpoint gives."""

import contextlib
import json
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fullbore._native import BlockEngine
from fullbore.errors import RunError, UserError
from fullbore.modules import keywords, state
from fullbore.modules.batches import Batch
from fullbore.modules.inventory import Inventory
from fullbore.modules.replay import Replay
from fullbore.modules.script import Outline, Script
from fullbore.modules.team import Team
from fullbore.place import name_ranks

_PLAN = "blocks.json"
_ONLY_IN_FORWARD = (
    "A parameter has values only during the forward of its block. In place of torch.utils.checkpoint, give "
    "recompute=True."
)


class Core:
    def __init__(
        self,
        settings: Mapping[str, Any],
        inventory: Inventory,
        team: Team,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.steps_done = 0
        self._settings = settings
        self._inventory = inventory
        self._team = team
        self._device = device
        self._dtype = dtype
        self._native = self._new_native()
        self._plan: list[Outline] = []
        self._parameters: list[str] = []  # Those that the plan uses.
        self._buffer_owners: dict[str, int] = {}
        self._saved_step = 0
        self._has_run = False
        self._is_running = False

    def start(self) -> None:
        with _in_keywords():
            files = self._native.newest_files() if self._settings.get("resume") else {}
        if files and _PLAN not in files:
            raise UserError(f"the checkpoints in {self._settings['out']} are those of `fullbore train`.")
        if files:
            state.make_room_for_buffers(self._inventory)
        state.share_buffers(self._inventory, self._team, self._device, self._dtype)
        if files:
            # It only holds the state until the first batch shows what the model and its placement are now.
            self._build([outline | {"rank": None} for outline in json.loads(files[_PLAN])], resumes=True)

    def rate(self, step: int) -> float:
        if step > self._settings.get("steps", step):
            raise UserError(
                f"the learning rate ends with steps={self._settings['steps']}, and this is step {step}."
            )
        return self._native.rate(step)

    def check_batch(self, batch: Batch) -> None:
        """Only the first, which shows a sampler that deals each rank a part, or a seed that was not set."""
        if self._has_run or self._team.size == 1:
            return
        checksums = self._team.all_gather(torch.tensor([batch.checksum()])).flatten().tolist()
        if others := [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]:
            raise UserError(
                f"every rank must pass the whole batch, but that of {name_ranks(others)} is not that of "
                "rank 0. Give all ranks the same seed, and use no DistributedSampler."
            )

    def prepare_for(self, scripts: list[Script]) -> None:
        if not self._has_run:
            plan = self._team.from_leader(scripts[0].plan())
            if self._essence(plan) != self._essence(self._plan):
                self._build(plan, resumes=self.steps_done > 0)
        if not all(script.follows(self._plan) for script in scripts):
            raise UserError(
                "the forward must call the same blocks, and connect them in the same way, for every "
                "microbatch, in training and in evaluation. What comes and goes belongs inside a block."
            )

    def step(self, lr: float, has_targets: bool, replay: Replay) -> dict[str, Any]:
        with self._running():
            line = self._native.step(self.steps_done + 1, lr, replay.microbatches, has_targets, replay)
        self.steps_done += 1
        metrics: dict[str, Any] = json.loads(line)
        return metrics

    def evaluate(self, replay: Replay) -> float:
        """Of the model that `gather` gives, whose buffers are the first replica's."""
        buffers = state.buffers_of_first_replica(
            self._inventory, self._buffer_owners, self._team, self._settings["dp"]
        )
        with self._running(), self._inventory.replaced(buffers):
            return self._native.evaluate(self.steps_done, replay.microbatches, replay)

    def gather(self) -> dict[str, Tensor]:
        """On rank 0, all that the model itself does not have up to date."""
        weights = {name: self._native.gather(name) for name in self._parameters}
        return weights | state.gather_buffers(self._inventory, self._buffer_owners, self._team)

    def save(self) -> None:
        if self._saved_step == self.steps_done:
            return  # To write it again, the only whole checkpoint might have to go first.
        buffers = state.gather_buffers(self._inventory, self._buffer_owners, self._team)
        with _in_keywords():
            files = state.buffers_as_files(buffers) | {_PLAN: json.dumps(self._plan).encode()}
            self._native.save(self.steps_done, files)
        self._saved_step = self.steps_done

    def close(self) -> None:
        self._native.close()

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        if self._is_running:
            raise RunError("a step has failed half-way, so no other can follow.")
        self._has_run = self._is_running = True
        try:
            # Each op has noted its own autocast, and the engine's own arithmetic must have none.
            with torch.autocast(self._device.type, enabled=False), _in_keywords():
                yield
        except Exception as error:
            if not isinstance(error, RunError) and hasattr(error, "add_note"):
                error.add_note(f"Raised on rank {self._team.rank}, in {self._native.activity()}.")
                if isinstance(error, RuntimeError) and "meta" in str(error):
                    error.add_note(_ONLY_IN_FORWARD)
            raise
        self._is_running = False

    def _new_native(self) -> BlockEngine:
        settings = json.dumps(keywords.for_native(self._settings, self._device))
        with _in_keywords():
            return BlockEngine(settings, self._team.rank, self._team.size, self._team.connector())

    def _build(self, plan: list[Outline], *, resumes: bool) -> None:
        names = list(dict.fromkeys(name for outline in plan for name in outline["parameters"]))
        if strangers := [name for name in names if name not in self._inventory.parameter_set]:
            raise UserError(f"the checkpoint is of another model: this one has no parameter {strangers[0]}.")
        if self._plan:
            self._native.close()
            self._native = self._new_native()
        with _in_keywords():
            specs = [_spec(name, self._inventory[name]) for name in names]
            ranks = self._native.build(json.dumps(plan), json.dumps(specs), self._placement(plan))
            if resumes:
                self._resume()
            else:
                state.load_weights(self._inventory, names, self._native, self._team)
        self._inventory.release(names, self._dtype)
        self._plan, self._parameters = plan, names
        self._buffer_owners = {
            name: rank * self._settings["dp"]  # Its first replica.
            for outline, rank in zip(plan, ranks, strict=True)
            for name in outline["buffers"]
        }

    def _resume(self) -> None:
        self.steps_done, files, problems = self._native.resume()
        self._saved_step = self.steps_done
        state.restore_buffers(self._inventory, files)
        for problem in problems:
            warnings.warn(problem, RuntimeWarning, stacklevel=1)

    def _placement(self, plan: list[Outline]) -> list[int]:
        """A block that is not placed stays with the one before it. Empty, for the engine to cut by cost."""
        pp = self._settings["pp"]
        placed = [outline["rank"] for outline in plan if outline["rank"] is not None]
        if pp == 1 or not placed:
            return []
        if empty := set(range(pp)) - set(placed):
            raise UserError(
                f"pp is {pp}, but the forward calls no block that is placed on {name_ranks(empty)}."
            )
        ranks = placed[:1]
        for outline in plan:
            ranks.append(ranks[-1] if outline["rank"] is None else outline["rank"])
        return ranks[1:]

    def _essence(self, plan: list[Outline]) -> Any:
        """Costs change with the batch's size, which is no reason to build again."""
        return [outline | {"cost": None, "rank": None} for outline in plan], self._placement(plan)


def _spec(name: str, parameter: Tensor) -> dict[str, Any]:
    frozen = not parameter.requires_grad
    return {"name": name, "shape": parameter.shape, "decays": parameter.dim() >= 2, "frozen": frozen}


@contextlib.contextmanager
def _in_keywords() -> Iterator[None]:
    try:
        yield
    except (UserError, RunError) as error:
        error.args = (keywords.without_dashes(str(error)),)
        raise
