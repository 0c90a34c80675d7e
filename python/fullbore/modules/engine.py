"""The public class."""

import contextlib
import hashlib
import json
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fullbore import agreement
from fullbore.devices import take_device
from fullbore.errors import RunError, UserError
from fullbore.groups import Groups
from fullbore.modules import blocks, causal_lm, keywords, team
from fullbore.modules.batches import Batch
from fullbore.modules.core import Core
from fullbore.modules.folder import Folder
from fullbore.modules.inventory import Inventory
from fullbore.modules.loss import CountFunction, Loss, LossFunction
from fullbore.modules.replay import Replay
from fullbore.modules.results import EvalResult, StepResult
from fullbore.modules.script import Script
from fullbore.modules.writer import Writer
from fullbore.options import DEFAULT_TIMEOUT

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Engine:
    """Trains a torch.nn.Module with AdamW, through a pipeline, on sharded replicas, or alone.

    Every rank of the job makes the same calls with the same arguments. With the first batch the engine takes
    the parameters out of the model, which keeps only their shapes. `state_dict` gives them back.

    Args:
        model: A module, or a list of modules of which each feeds the next.
        loss_fn: From the model's outputs and the targets of a microbatch to its mean loss. Without one, the
            model returns its loss, or is a causal language model of transformers, with labels as targets.
        microbatches: How many each replica cuts its share of a batch into. By default twice `pp` in a
            pipeline, and else 1.
        count_fn: From the targets of a microbatch to the number of terms in its mean, which is its weight in
            the step. By default that is what the loss's cross-entropy divides by, and else the samples.
        **settings: The flags of `fullbore train` with underscores, such as `lr`, `pp`, `zero` or `offload`.

    Raises:
        UserError: A setting is wrong, or has no meaning here.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        loss_fn: LossFunction | None = None,
        *,
        microbatches: int | None = None,
        count_fn: CountFunction | None = None,
        **settings: "Unpack[keywords.Keywords]",
    ) -> None:
        given = keywords.check({**settings, "microbatches": microbatches})
        self._model = blocks.as_module(model)
        self._inventory = Inventory(self._model)
        if not any(parameter.requires_grad for parameter in self._model.parameters()):
            raise UserError("the model has no parameter to train.")

        timeout, transport = given.get("timeout", DEFAULT_TIMEOUT), given.get("transport", "auto")
        meeting = team.join(timeout)
        agreement.require(meeting.exchange("settings", _facts(given, self._inventory)))
        self._settings = keywords.with_defaults(given, self._model, meeting.place.size)
        self._device = torch.device(take_device(given.get("device"), transport, meeting.place))
        self._dtype = keywords.DTYPES[self._settings["dtype"]]
        if "threads" in given:
            torch.set_num_threads(given["threads"])

        self._loss = Loss(self._model, loss_fn, count_fn, self._device)
        self._writer = Writer(self._model, self._inventory, self._loss, self._device, self._dtype)
        self._team = team.Team(Groups(meeting, transport, str(self._device), timeout))
        self._core = Core(self._settings, self._inventory, self._team, self._device, self._dtype)
        self._folder = Folder(self._settings, meeting) if "out" in given else None
        self._closed = False
        try:
            self._core.start()
            if self._folder is not None:
                self._folder.clear()
        except BaseException:
            self._abort()
            raise

    @property
    def rank(self) -> int:
        """This process's rank in the job."""
        return self._team.rank

    @property
    def device(self) -> torch.device:
        """Where this rank computes. The engine moves each microbatch there."""
        return self._device

    @property
    def steps_done(self) -> int:
        """With those of the run that was resumed."""
        return self._core.steps_done

    def step(self, inputs: Any, targets: Any = None, *, lr: float | None = None) -> StepResult:
        """Trains on one batch, all of which every rank passes.

        Inputs and targets are tensors whose first dimension counts the samples, or tuples and dicts of such.
        A tuple or dict of inputs is spread over the model's arguments, unless it takes only one. `lr`
        replaces the learning rate for this step.

        If the model or the loss raises on one rank, this raises on all, there the original exception and
        elsewhere a `RunError`, and the engine is closed.
        """
        # Every rank finds these mistakes, so they need not cost the weights.
        self._require_open()
        step = self.steps_done + 1
        rate = self._core.rate(step) if lr is None else _checked_rate(lr)
        batch = Batch(inputs, targets)
        self._inventory.check_frozen()

        with self._together(), causal_lm.without_cache(self._model):
            with torch.enable_grad():
                replay, count = self._prepare(batch, step)
            metrics = self._core.step(rate, count > 0, replay)
        for warning in metrics.get("warnings", []):
            warnings.warn(warning, RuntimeWarning, stacklevel=2)
        every = self._settings.get("save_every")
        if every and (step % every == 0 or step == self._settings.get("steps")):
            self.save()
        loss, norm = (math.nan if metrics[key] is None else metrics[key] for key in ("loss", "grad_norm"))
        return StepResult(step=step, loss=loss, grad_norm=norm, lr=rate, skipped=metrics["skipped"])

    def evaluate(self, inputs: Any, targets: Any = None) -> EvalResult:
        """The loss of a batch like those of `step`, by forwards alone and with the model in eval mode."""
        self._require_open()
        batch = Batch(inputs, targets)
        with (
            self._together(),
            causal_lm.without_cache(self._model),
            _in_eval_mode(self._model),
            torch.no_grad(),
        ):
            replay, count = self._prepare(batch, step=0)
            return EvalResult(loss=self._core.evaluate(replay), count=count)

    def state_dict(self) -> dict[str, Any]:
        """Collective. Rank 0 gets copies of the model's whole tensors, on the CPU. The others get {}."""
        with self._together():
            tensors = self._core.gather()
        if self.rank != 0:
            return {}
        with self._inventory.replaced(tensors):
            weights = self._model.state_dict()
        if empty := [name for name, one in weights.items() if isinstance(one, Tensor) and one.is_meta]:
            warnings.warn(
                f"{', '.join(empty)}: no values, since rank 0 was given none and no step has used any.",
                RuntimeWarning,
                stacklevel=2,
            )
        return weights

    def save(self) -> None:
        """Collective. Writes a checkpoint under `out`, from which `resume=True` goes on in any layout."""
        if "out" not in self._settings:
            raise UserError("save needs the engine to have out, the folder for checkpoints.")
        if self.steps_done == 0:
            raise UserError("there is nothing to save before the first step.")
        with self._together():
            self._core.save()

    def close(self) -> None:
        """Frees the weights, the optimizer's state and `out`. Jobs on several GPUs must call it to end."""
        if not self._closed:
            self._release()
            self._team.groups.close()

    def _prepare(self, batch: Batch, step: int) -> tuple[Replay, float]:
        """Returns this replica's work on the batch, and how many terms the loss has on all."""
        self._core.check_batch(batch)
        dp, seed = self._settings["dp"], self._settings.get("seed", 0)
        parts = self._settings["microbatches"] * dp
        scripts = {
            number: self._writer.write(
                batch.part(number, parts, self._device, self._dtype), int(_digest([seed, step, number]), 16)
            )
            for number in range(self.rank % dp, parts, dp)
        }
        self._core.prepare_for(list(scripts.values()))
        count = self._share_out_loss(list(scripts.values()))
        recomputes = torch.is_grad_enabled() and self._settings.get("recompute", False)
        return Replay(scripts, self._inventory, self._loss, self._device, recomputes), count

    def _share_out_loss(self, scripts: list[Script]) -> float:
        dp = self._settings["dp"]
        counts = torch.tensor([script.count for script in scripts], dtype=torch.float64)
        if dp > 1:
            counts = self._team.all_gather(counts)[:dp]  # The first rank of each replica.
        total = math.fsum(counts.flatten().tolist())
        for script in scripts:
            script.share = script.count / total if total else 0
        return total

    def _require_open(self) -> None:
        if self._closed:
            raise RunError("the engine has been closed, by close() or by a failure.")

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        """Around what all ranks do. One that fails ends the others' waits."""
        self._require_open()
        try:
            yield
        except BaseException:
            if self._team.size > 1:
                self._abort()
            raise

    def _abort(self) -> None:
        self._team.abort()
        self._release()

    def _release(self) -> None:
        self._closed = True
        self._core.close()
        if self._folder is not None:
            self._folder.close()


@contextlib.contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():  # Parents first, since train() passes the mode on.
            if module.training != training:
                module.train(training)


def _checked_rate(lr: float) -> float:
    if not (math.isfinite(lr) and lr >= 0):
        raise UserError(f"lr must be a number from 0 up, not {lr}.")
    return float(lr)


def _facts(given: dict[str, Any], inventory: Inventory) -> agreement.Facts:
    tensors: list[Tensor] = [inventory[name] for name in (*inventory.parameters, *inventory.buffers)]
    shapes = [inventory.parameters, [(one.shape, str(one.dtype), one.requires_grad) for one in tensors]]
    options = {keywords.without_dashes(flag): value for flag, value in agreement.of_options(given).items()}
    return options | {
        "microbatches": str(given.get("microbatches")),
        "schedule": Path(given.get("schedule", "none")).name,  # A file may lie elsewhere on another host.
        "whether there is an out": str("out" in given),
        "the model's tensors": _digest(shapes),
    }


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:15]
