"""Runs one rank of a job that torchrun, mpirun or srun has started."""

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fullbore import agreement, hosts, signals
from fullbore.ending import Ending
from fullbore.job import Job
from fullbore.launch import rendezvous, tether
from fullbore.launch.launchers import Launcher
from fullbore.launch.member import Member
from fullbore.place import take_cores
from fullbore.progress import Display

if TYPE_CHECKING:
    from fullbore.meeting import Meeting

_COURTESY_SECONDS = 0.5  # A launcher may kill all ranks as soon as one exits, and another is to speak first.
_REFEREE_SECONDS = 15.0  # For it to tell the others, some of which may not have joined yet.
_REPRIEVE_SECONDS = 2.0  # A frozen rank is killed only after the others have said that it is frozen.


def join(
    launcher: Launcher, given: dict[str, Any], timeout: float, prepare: Callable[[], Job], display: Display
) -> None:
    """Returns if the job succeeds, and else ends the process.

    The ranks meet before they `prepare`, so that all hear of a file that one host lacks.
    """
    if launcher.is_parent:
        tether.die_with_parent()
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Its warnings would repeat our one message.
    cores = os.sched_getaffinity(0)  # Before torch is imported: OpenMP may bind this thread.
    arrival = rendezvous.arrive(launcher, timeout)
    leaving = threading.Lock()

    def leave(ending: Ending, speak: bool) -> None:
        leaving.acquire()
        display.close()
        if speak:
            ending.announce()
        else:
            time.sleep(_COURTESY_SECONDS)
        if arrival.referee:
            arrival.referee.join(_REFEREE_SECONDS)
        ending.exit_now()

    def work() -> Ending:
        job = prepare()
        from fullbore import rank
        from fullbore.meeting import Meeting

        meeting = Meeting.open(
            launcher.place,
            timeout,
            arrival.store_port,
            arrival.store_listener,
            arrival.own_address,
            arrival.leaders_address,
        )
        agreement.require(meeting.gather("inputs", agreement.of_inputs(given, job)))
        return rank.train(job, meeting, _share_cores(meeting, cores, job), member.controls, display.report)

    with contextlib.closing(tether.DeadMansSwitch()) as switch:
        member = Member(
            arrival.line,
            launcher.place,
            timeout,
            leave,
            lambda seconds: switch.hold(seconds + _REPRIEVE_SECONDS),
        )
        with signals.handled(member.controls, display.stopping, member.interrupt):
            member.run(work)
    if arrival.referee:
        arrival.referee.join()


def _share_cores(meeting: "Meeting", cores: set[int], job: Job) -> int:
    """Divides the cores among the ranks that were given the same ones, so a launcher's binding holds."""
    own = f"{hosts.this_machine()} {sorted(cores)}"
    sharers = [rank for rank, other in enumerate(meeting.exchange("cores", own)) if other == own]
    place = dataclasses.replace(
        meeting.place, local_rank=sharers.index(meeting.place.rank), local_size=len(sharers)
    )
    return take_cores(place, job.threads, cores)
