"""What every rank does, whoever started it."""

import contextlib
import json
import os
import signal
from pathlib import Path
from typing import Any

import torch

from fullbore import agreement
from fullbore._native import Group, Trainer
from fullbore.devices import choose_device
from fullbore.ending import SIGNALLED, Ending
from fullbore.errors import UserError
from fullbore.groups import Groups
from fullbore.job import Controls, Job, Report
from fullbore.meeting import Meeting
from fullbore.output import Lock
from fullbore.place import Place, name_ranks


def train(job: Job, meeting: Meeting, threads: int, controls: Controls, report: Report) -> Ending:
    """Returns success, or how to end a run that has saved a checkpoint and stopped on request."""
    try:
        with contextlib.closing(Lock(job.output.folder)) as lock:
            return _Rank(job, meeting, controls, report, lock).train(threads)
    except UserError as error:
        raise UserError(job.with_users_names(str(error))) from None


class _Rank:
    def __init__(self, job: Job, meeting: Meeting, controls: Controls, report: Report, lock: Lock) -> None:
        self.job = job
        self.meeting = meeting
        self.controls = controls
        self.report = report
        self.lock = lock
        self.leads = meeting.place.rank == 0
        device = take_device(job.device, job.transport, meeting.place)
        self.groups = Groups(meeting, job.transport, device, job.timeout)
        self.step = 0

    def train(self, threads: int) -> Ending:
        trainer = self._load(threads)
        description = json.loads(trainer.describe())
        # Defaults depend on the device, which may differ between ranks.
        agreement.require(self.meeting.gather("loaded", agreement.of_options(description["settings"])))
        description["warnings"] = [*map(self.job.with_users_names, description["warnings"])]
        description["warnings"] += self._take_output()

        self.controls.request_stop = trainer.request_stop
        self.meeting.exchange("ready")
        self.controls.begin_phase(trainer.activity)
        if self.leads:
            transports = " and ".join(sorted(self.groups.transports_used, reverse=True))
            self.report("started", description | {"transport": transports})
        finished = trainer.run(self._on_step, self.job.companions)
        if finished:
            self._export(trainer)
        self.groups.close()
        return Ending() if finished else self._stopped()

    def _load(self, threads: int) -> Trainer:
        if self.leads and self.job.output.folder.is_dir():
            self.lock.take()  # Before a checkpoint is read, which another run could replace.
        self.controls.begin_phase(lambda: "the loading of the model")
        settings = self.job.settings | {"device": self.groups.device, "threads": threads}
        return Trainer(json.dumps(settings), self.meeting.place.rank, self.meeting.place.size, self._connect)

    def _connect(self, name: str, ranks: list[int]) -> Group:
        self.report("connecting", {})
        return self.groups.connect(name, ranks)

    def _take_output(self) -> list[str]:
        """An earlier run is cleared only once no rank can refuse this one. Returns warnings."""
        warnings = self._check_that_output_is_shared() if self.meeting.place.size > 1 else []
        if self.leads:
            self.job.output.create()
            self.lock.take()
            self.job.output.clear(Path(self.job.settings["model"]))
        return warnings

    def _check_that_output_is_shared(self) -> list[str]:
        output = self.job.output
        with output.marked() if self.leads else contextlib.nullcontext() as mark:
            mark = self.meeting.exchange("marked", mark, ranks=[0])[0]
            sees_mark = self.meeting.gather("looked", output.has_mark(mark))
        if all(sees_mark):
            return []
        apart = name_ranks(rank for rank, sees in enumerate(sees_mark) if not sees)
        problem = f"--out {output.folder} is another folder for {apart} than for rank 0"
        if output.resume or "save_every" in self.job.settings:
            raise UserError(f"{problem}. Checkpoints need a file system that all hosts share.")
        return [f"{problem}, so a checkpoint that a signal asks for cannot be resumed."]

    def _on_step(self, line: str) -> None:
        metrics: dict[str, Any] = json.loads(line)
        self.step = metrics["step"]
        if self.leads:
            self.report("stepped", metrics)

    def _export(self, trainer: Trainer) -> None:
        output = self.job.output
        if self.leads:
            output.stage(self.job.companions)
        trainer.export(str(output.staging))
        if self.leads:
            output.publish()

    def _stopped(self) -> Ending:
        output = self.job.output
        change = " with --resume" + " in place of --overwrite" * output.overwrite
        return Ending(
            SIGNALLED + (self.controls.signal or signal.SIGTERM),
            f"stopped after step {self.step}, which is saved in {output.checkpoints}. "
            f"To go on, repeat the command{'' if output.resume else change}.",
        )


def take_device(asked: str | None, transport: str, place: Place) -> str:
    device = choose_device(asked, place, 0 if asked == "cpu" else torch.cuda.device_count())
    if device == "cpu":
        if transport == "nccl":
            raise UserError("--transport nccl needs a GPU for each rank. Use shm or gloo.")
        return device
    if place.size > 1 and transport in ("auto", "nccl"):
        # Loading a kernel on first use can wait for a posted receive, which in turn waits for this rank.
        os.environ.setdefault("CUDA_MODULE_LOADING", "EAGER")
    torch.cuda.set_device(device)
    return device
