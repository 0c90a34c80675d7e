"""Runs one rank of a job that torchrun, mpirun or srun has started."""

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fullbore import agreement, hosts, signals
from fullbore.devices import choose_device, load_kernels_eagerly
from fullbore.ending import Ending
from fullbore.errors import RunError, UserError
from fullbore.job import Controls, Job, Resources
from fullbore.launch import launchers, rendezvous, tether
from fullbore.launch.launchers import Launcher
from fullbore.launch.line import allowed_silence
from fullbore.launch.member import Member
from fullbore.launch.referee import LATECOMER_SECONDS
from fullbore.launch.rendezvous import Arrival
from fullbore.place import take_cores, usable_cores
from fullbore.progress import Display

if TYPE_CHECKING:
    from fullbore.meeting import Meeting

_COURTESY_SECONDS = 0.5  # A launcher may kill all ranks as soon as one exits, and another is to speak first.
_REPRIEVE_SECONDS = 2.0  # A frozen rank is killed only after the others have said that it is frozen.


def join(
    launcher: Launcher, given: dict[str, Any], timeout: float, prepare: Callable[[], Job], display: Display
) -> None:
    """Returns if the job succeeds, and else ends the process.

    The ranks meet before they `prepare`, so that all hear of a file that one host lacks.
    """
    cores = os.sched_getaffinity(0)  # Before torch is imported: OpenMP may bind this thread.
    try:
        arrival = _arrive(launcher, timeout, patience=allowed_silence(timeout, starting=True))
    except UserError as error:
        raise Ending.of(error) from None  # There is nobody to share it with.

    def work(controls: Controls) -> Ending:
        load_kernels_eagerly(given.get("transport", "auto"), launcher.place)
        job = prepare()
        from fullbore import rank
        from fullbore.meeting import Meeting
        from fullbore.planning import for_training

        meeting = Meeting.open(
            launcher.place,
            timeout,
            arrival.store_port,
            arrival.store_listener,
            arrival.own_address,
            arrival.leaders_address,
        )
        agreement.require(meeting.gather("inputs", agreement.of_inputs(given, job)))
        job = dataclasses.replace(job, resources=_count_resources(meeting, cores, job))
        if not job.has_layout:  # One rank chooses, since hosts may differ.
            chosen = for_training.choose_layout(job, display.say) if meeting.place.rank == 0 else None
            job = job.with_settings(meeting.exchange("layout", chosen, ranks=[0])[0])
        return rank.work(job, meeting, _share_cores(meeting, cores, job), controls, display.report)

    _take_part(launcher, arrival, timeout, display, work)


def share_mistake(mistake: UserError) -> None:
    """Ends a launcher's job with a mistake in the flags, once. Returns if there is no job within reach."""

    def work(controls: Controls) -> Ending:
        raise mistake

    with contextlib.suppress(UserError, RunError):
        if launcher := launchers.find():
            arrival = _arrive(launcher, LATECOMER_SECONDS, patience=LATECOMER_SECONDS)
            _take_part(launcher, arrival, LATECOMER_SECONDS, Display(quiet=True), work)


def _arrive(launcher: Launcher, timeout: float, patience: float) -> Arrival:
    if launcher.is_parent:
        tether.die_with_parent()
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Its warnings would repeat our one message.
    return rendezvous.arrive(launcher, timeout, patience)


def _take_part(
    launcher: Launcher, arrival: Arrival, timeout: float, display: Display, work: Callable[[Controls], Ending]
) -> None:
    leaving = threading.Lock()

    def leave(ending: Ending, speak: bool) -> None:
        leaving.acquire()
        display.close()
        if speak:
            ending.announce()
        else:
            time.sleep(_COURTESY_SECONDS)
        if arrival.referee:
            arrival.referee.join(LATECOMER_SECONDS)
        ending.exit_now()

    with contextlib.closing(tether.DeadMansSwitch(_REPRIEVE_SECONDS)) as switch:
        member = Member(arrival.line, launcher.place, timeout, leave, on_beat=switch.hold)
        with signals.handled(member.controls, display.stopping, member.interrupt):
            member.run(lambda: work(member.controls))
    if arrival.referee:
        arrival.referee.join()


def _count_resources(meeting: "Meeting", cores: set[int], job: Job) -> Resources:
    """Only rank 0 needs them. It takes the other hosts to be like its own."""
    import torch

    device = choose_device(job.device, meeting.place, 0 if job.device == "cpu" else torch.cuda.device_count())
    gpu = None if device == "cpu" else str(torch.cuda.get_device_properties(device).uuid)
    own = hosts.this_host(), sorted(cores), gpu
    everyone = meeting.gather("resources", own) or [own]
    neighbours = [(their_cores, their_gpu) for host, their_cores, their_gpu in everyone if host == own[0]]
    return Resources(
        cores=usable_cores({core for their_cores, _ in neighbours for core in their_cores}),
        hosts=len({host for host, _, _ in everyone}),
        ranks=meeting.place.size,
        gpus=len({their_gpu for _, their_gpu in neighbours} - {None}),
    )


def _share_cores(meeting: "Meeting", cores: set[int], job: Job) -> int:
    """Divides the cores among the ranks that were given the same ones, so a launcher's binding holds."""
    own = f"{hosts.this_machine()} {sorted(cores)}"
    sharers = [rank for rank, other in enumerate(meeting.exchange("cores", own)) if other == own]
    place = dataclasses.replace(
        meeting.place, local_rank=sharers.index(meeting.place.rank), local_size=len(sharers)
    )
    return take_cores(place, job.threads, cores)
