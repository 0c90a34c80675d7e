"""Starts the ranks of a job on this host, and referees them. That takes no import of torch."""

import contextlib
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from fullbore import signals
from fullbore.ending import SIGNALLED, Ending
from fullbore.job import Controls, Event, Job
from fullbore.launch import tether
from fullbore.launch.line import Line
from fullbore.launch.member import Member
from fullbore.launch.referee import Referee
from fullbore.place import LOOPBACK, Place, take_cores, usable_cores
from fullbore.progress import Display

_EXIT_SECONDS = 10.0  # For a rank that has finished.
# A rank imports from where the launcher does, and not from the working directory.
_RANK_PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; from fullbore.launch.local import main; main()"


@dataclass(frozen=True)
class _Orders:
    job: Job
    place: Place
    launcher: int
    line: int  # A descriptor, which the rank inherits.
    port: int  # Of the store.
    listener: int | None  # The store's socket, which only rank 0 inherits.


def launch(job: Job, size: int, display: Display) -> Ending:
    with (
        socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN) as listener,
        contextlib.closing(_Launcher(job, size, listener, display)) as launcher,
        signals.handled(launcher.controls, display.stopping, launcher.exit_now),
    ):
        return launcher.run()


class _Launcher:
    def __init__(self, job: Job, size: int, listener: socket.socket, display: Display) -> None:
        self.controls = Controls()
        self._job = job
        self._size = size
        self._listener = listener
        self._display = display
        self._referee = Referee(size, job.timeout, self._on_event, self._explain_death)
        self._processes: list[subprocess.Popen[bytes]] = []

    def run(self) -> Ending:
        # The rest follow once rank 0 has accepted the job, so a mistyped --pp 100 cannot fill the memory.
        self._start(up_to=max(2, usable_cores()))
        verdict = self._referee.preside()
        if verdict.code == 0:
            self._referee.pronounce(verdict)
            with contextlib.suppress(subprocess.TimeoutExpired):
                for process in self._processes:
                    process.wait(_EXIT_SECONDS)
        elif self.controls.signal and not verdict.is_error:
            verdict.code = SIGNALLED + self.controls.signal  # Rank 0 got SIGTERM, whichever came here.
        return verdict

    def exit_now(self, ending: Ending) -> None:
        self._kill()
        self._display.exit_now(ending)

    def close(self) -> None:
        self._kill()
        self._referee.close()

    def _on_event(self, event: Event, fields: dict[str, Any]) -> None:
        if event == "connecting":
            self._start(up_to=self._size)
        elif event == "started":
            self.controls.request_stop = self._processes[0].terminate
        self._display.report(event, fields)

    def _start(self, up_to: int) -> None:
        for rank in range(len(self._processes), min(up_to, self._size)):
            ours, theirs = socket.socketpair()
            listener = self._listener.fileno() if rank == 0 else None
            place = Place(rank, self._size, rank, self._size)
            port = self._listener.getsockname()[1]
            orders = _Orders(self._job, place, os.getpid(), theirs.fileno(), port, listener)
            with theirs, signals.blocked():
                process = subprocess.Popen(
                    [sys.executable, "-c", _RANK_PROGRAM, f"rank={rank}", *sys.path],
                    stdin=subprocess.PIPE,
                    pass_fds=[fd for fd in (orders.line, listener) if fd is not None],
                    env={"TORCH_CPP_LOG_LEVEL": "ERROR"} | os.environ | {"NCCL_SOCKET_IFNAME": "lo"},
                )
            self._processes.append(process)
            self._referee.add(rank, Line(ours))
            assert process.stdin is not None
            with contextlib.suppress(BrokenPipeError), process.stdin:  # Its line tells of an early death.
                pickle.dump(orders, process.stdin)

    def _explain_death(self, rank: int) -> str:
        try:
            code = self._processes[rank].wait(1)
        except subprocess.TimeoutExpired:  # A large process takes a while to go.
            return "died"
        if code == -signal.SIGKILL:
            return "got killed (SIGKILL), by a user or by the system for lack of memory"
        return (
            f"died of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
        )

    def _kill(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()


def main() -> None:
    """The program of a started rank. Ctrl-C stays blocked here: the launcher answers it."""
    tether.die_with_parent()
    try:
        orders: _Orders = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):
        return
    if os.getppid() != orders.launcher:  # It died before the kernel was asked to pass that on.
        return
    job, place = orders.job, orders.place
    threads = take_cores(place, job.threads)
    line = Line(socket.socket(fileno=orders.line))
    member = Member(line, place, math.inf, leave=lambda ending, speak: ending.exit_now())

    def work() -> Ending:
        from fullbore import rank
        from fullbore.meeting import Meeting

        meeting = Meeting.open(place, job.timeout, orders.port, orders.listener)
        return rank.work(job, meeting, threads, member.controls, line.send)

    with signals.handled(member.controls, lambda number: None, member.interrupt):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        member.run(work)
