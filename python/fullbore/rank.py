"""What every rank does, whoever started it."""

import contextlib
import json
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from fullbore import agreement
from fullbore._native import Evaluator, Group, Trainer
from fullbore.charts import Charts
from fullbore.devices import take_device
from fullbore.ending import SIGNALLED, Ending
from fullbore.errors import UserError
from fullbore.groups import Groups
from fullbore.job import Controls, Event, Job, Report
from fullbore.meeting import Meeting
from fullbore.output import Lock, Output
from fullbore.place import name_ranks
from fullbore.planning.for_training import require_room

_Native = TypeVar("_Native", Trainer, Evaluator)
_Connect = Callable[[str, list[int]], Group]


def work(job: Job, meeting: Meeting, threads: int, controls: Controls, report: Report) -> Ending:
    """Returns success, or how to end a run that has saved a checkpoint and stopped on request."""
    try:
        rank = _Rank(job, meeting, threads, controls, report)
        if job.output is None:
            return _evaluate(rank)
        with contextlib.closing(Lock(job.output.folder)) as lock:
            return _Training(rank, job.output, lock).run()
    except UserError as error:
        raise UserError(job.with_users_names(str(error))) from None


class _Rank:
    def __init__(self, job: Job, meeting: Meeting, threads: int, controls: Controls, report: Report) -> None:
        self.job = job
        self.meeting = meeting
        self.controls = controls
        self.leads = meeting.place.rank == 0
        device = take_device(job.device, job.transport, meeting.place)
        if device != "cpu":
            _tighten_gpu_arithmetic(reproducible=job.settings.get("reproducible", False))
        self.groups = Groups(meeting, job.transport, device, job.timeout)
        self._threads = threads
        self._report = report

    def load(self, kind: Callable[[str, int, int, _Connect], _Native]) -> tuple[_Native, dict[str, Any]]:
        """The engine's side of this rank, and its description."""
        self.controls.begin_phase(lambda: "the loading of the model")
        settings = self.job.settings | {"device": self.groups.device, "threads": self._threads}
        native = kind(json.dumps(settings), self.meeting.place.rank, self.meeting.place.size, self._connect)
        description: dict[str, Any] = json.loads(native.describe())
        agreement.require(self.meeting.gather("loaded", agreement.of_description(description)))
        description["warnings"] = [*map(self.job.with_users_names, description["warnings"])]
        description["transport"] = " and ".join(sorted(self.groups.transports_used, reverse=True))
        return native, description

    def report(self, event: Event, fields: dict[str, Any]) -> None:
        """For the whole job."""
        if self.leads:
            self._report(event, fields)

    def _connect(self, name: str, ranks: list[int]) -> Group:
        self.report("connecting", {})
        return self.groups.connect(name, ranks)


def _evaluate(rank: _Rank) -> Ending:
    evaluator, description = rank.load(Evaluator)
    rank.controls.begin_phase(evaluator.activity)
    rank.report("warned", description)
    sizes = {"of": description["samples"], "seq_len": description["settings"]["seq_len"]}
    evaluator.run(lambda totals: rank.report("evaluated", json.loads(totals) | sizes))
    rank.groups.close()
    return Ending()


class _Training:
    def __init__(self, rank: _Rank, output: Output, lock: Lock) -> None:
        self.rank = rank
        self.output = output
        self.lock = lock
        self.step = 0
        self.charts: Charts | None = None

    def run(self) -> Ending:
        rank = self.rank
        if rank.leads and self.output.folder.is_dir():
            self.lock.take()  # Before a checkpoint is read, which another run could replace.
        if rank.leads:  # The others take no memory until it has connected.
            rank.report("warned", {"warnings": require_room(rank.job)})
        trainer, description = rank.load(Trainer)
        description["warnings"] += self._take_output()

        rank.controls.request_stop = trainer.request_stop
        rank.meeting.exchange("ready")
        rank.controls.begin_phase(trainer.activity)
        rank.report("started", description)
        with contextlib.ExitStack() as stack:
            if rank.leads:
                self.charts = Charts(self.output.folder, description["resumed_from"], self._warn)
                stack.callback(self.charts.close)
            finished = trainer.run(self._on_step, rank.job.companions)
        if finished:
            self._export(trainer)
        rank.groups.close()
        return Ending() if finished else self._stopped()

    def _take_output(self) -> list[str]:
        """An earlier run is cleared only once no rank can refuse this one. Returns warnings."""
        warnings = self._check_that_output_is_shared() if self.rank.meeting.place.size > 1 else []
        if self.rank.leads:
            self.output.create()
            self.lock.take()
            self.output.clear(Path(self.rank.job.settings["model"]))
        return warnings

    def _check_that_output_is_shared(self) -> list[str]:
        output, meeting = self.output, self.rank.meeting
        with output.marked() if self.rank.leads else contextlib.nullcontext() as mark:
            mark = meeting.exchange("marked", mark, ranks=[0])[0]
            sees_mark = meeting.gather("looked", output.has_mark(mark))
        if all(sees_mark):
            return []
        apart = name_ranks(rank for rank, sees in enumerate(sees_mark) if not sees)
        problem = f"--out {output.folder} is another folder for {apart} than for rank 0"
        if output.resume or "save_every" in self.rank.job.settings:
            raise UserError(f"{problem}. Checkpoints need a file system that all hosts share.")
        return [f"{problem}, so a checkpoint that a signal asks for cannot be resumed."]

    def _warn(self, warning: str) -> None:
        self.rank.report("warned", {"warnings": [warning]})

    def _on_step(self, line: str) -> None:
        metrics: dict[str, Any] = json.loads(line)
        self.step = metrics["step"]
        self.rank.report("stepped", metrics)
        if self.charts is not None:
            self.charts.add(metrics)

    def _export(self, trainer: Trainer) -> None:
        if self.rank.leads:
            self.output.stage(self.rank.job.companions)
        trainer.export(str(self.output.staging))
        if self.rank.leads:
            self.output.publish()

    def _stopped(self) -> Ending:
        output = self.output
        change = " with --resume" + " in place of --overwrite" * output.overwrite
        return Ending(
            SIGNALLED + (self.rank.controls.signal or signal.SIGTERM),
            f"stopped after step {self.step}, which is saved in {output.checkpoints}. "
            f"To go on, repeat the command{'' if output.resume else change}.",
        )


def _tighten_gpu_arithmetic(reproducible: bool) -> None:
    """These settings are the whole process's, so only the command makes them, and never a user's script."""
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    if reproducible:  # Otherwise flash attention's backward adds in any order.
        torch.set_deterministic_debug_mode("error")
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
