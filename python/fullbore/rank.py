"""What every rank does, whoever started it."""

import contextlib
import json
import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from fullbore._native import Group, Trainer
from fullbore.devices import choose_device, choose_transport
from fullbore.errors import RunError
from fullbore.groups import Groups
from fullbore.job import Job, Report
from fullbore.place import Place

OpenStore = Callable[[Place, timedelta], dist.Store]

_START_UP_SECONDS = 600  # Importing torch and loading weights may take longer than a short --timeout.


def train(job: Job, place: Place, threads: int, open_store: OpenStore, report: Report) -> None:
    groups = _join(job, place, open_store)
    leads = place.rank == 0
    everyone = range(place.size)

    def connect(name: str, ranks: list[int]) -> Group:
        report("connecting", {})
        return groups.connect(name, ranks)

    def on_step(line: str) -> None:
        if leads:
            report("stepped", json.loads(line))

    settings = job.settings | {"device": groups.device, "threads": threads}
    trainer = Trainer(json.dumps(settings), place.rank, place.size, connect)
    description = json.loads(trainer.describe())

    groups.meet("loaded", everyone)  # An earlier run is cleared only once no rank can refuse this one.
    with job.output.claim(Path(job.settings["model"])) if leads else contextlib.nullcontext():
        groups.meet("cleared", everyone)
        if leads:
            report("started", description | {"transport": groups.transport})
        trainer.run(on_step)
        if leads:
            job.output.stage(job.companions)
        trainer.export(str(job.output.staging))
        if leads:
            job.output.publish()
    groups.close()
    groups.meet("finished", everyone, wait=leads)  # Rank 0 may host the store, so it leaves last.


def _join(job: Job, place: Place, open_store: OpenStore) -> Groups:
    gpus = 0 if job.device == "cpu" else torch.cuda.device_count()
    device = choose_device(job.device, place, gpus)
    transport = choose_transport(job.transport, job.device, place, gpus)
    if transport == "nccl" and place.size > 1:
        # Loading a kernel on first use can wait for a posted receive, which in turn waits for this rank.
        os.environ.setdefault("CUDA_MODULE_LOADING", "EAGER")
    if device != "cpu":
        torch.cuda.set_device(device)
    patience = timedelta(seconds=max(job.timeout, _START_UP_SECONDS))
    try:
        store = open_store(place, patience) if place.size > 1 else dist.HashStore()
    except RuntimeError as error:
        raise RunError(f"cannot reach the other ranks: {error}") from None
    return Groups(store, place, transport, device, job.timeout)
