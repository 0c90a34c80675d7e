"""Starts the ranks of a job on this host, and ends them all when one fails.

The launcher never imports torch. It binds a loopback socket, on which rank 0 serves the store, and hears
from each rank over a pipe: its events, and at most one failure.
"""

import contextlib
import ctypes
import functools
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection, Pipe, wait
from typing import TYPE_CHECKING

from fullbore.errors import RunError, UserError
from fullbore.job import Job, Report
from fullbore.place import Place, take_cores, usable_cores

if TYPE_CHECKING:
    from torch.distributed import Store

_LOOPBACK = "127.0.0.1"
_GRACE_SECONDS = 2.0
_PR_SET_PDEATHSIG = 1
# A rank imports from where the launcher does, and not from the working directory.
_RANK_PROGRAM = "import sys; sys.path[:] = sys.argv[3:]; from fullbore.launch import rank_main; rank_main()"


@dataclass(frozen=True)
class _Orders:
    job: Job
    place: Place
    launcher: int
    port: int
    listener: int | None  # The socket's descriptor, which only rank 0 inherits.


def launch(job: Job, size: int, report: Report) -> None:
    with socket.create_server((_LOOPBACK, 0), backlog=socket.SOMAXCONN) as listener:
        ranks = _Ranks(job, size, listener)
        try:
            # The rest follow once the engine has accepted the layout, so that --pp 100 is refused quickly.
            ranks.start(up_to=max(2, usable_cores()))
            _supervise(ranks, report)
        finally:
            ranks.kill()


class _Ranks:
    def __init__(self, job: Job, size: int, listener: socket.socket) -> None:
        self.job = job
        self.size = size
        self.listener = listener
        self.processes: list[subprocess.Popen[bytes]] = []
        self.pipes: dict[Connection, int] = {}  # Of the ranks that have not yet failed or exited.

    def start(self, up_to: int) -> None:
        for rank in range(len(self.processes), min(up_to, self.size)):
            ours, theirs = Pipe()
            listener = self.listener.fileno() if rank == 0 else None
            with theirs, _interrupts_blocked():
                self.processes.append(
                    subprocess.Popen(
                        [
                            sys.executable,
                            "-c",
                            _RANK_PROGRAM,
                            f"rank={rank}",
                            str(theirs.fileno()),
                            *sys.path,
                        ],
                        stdin=subprocess.DEVNULL,
                        pass_fds=[fd for fd in (theirs.fileno(), listener) if fd is not None],
                        env=os.environ | {"NCCL_SOCKET_IFNAME": "lo"},
                    )
                )
            self.pipes[ours] = rank
            place = Place(rank, self.size, rank, self.size)
            with contextlib.suppress(ConnectionError):  # It has died already, which its pipe will tell.
                ours.send(_Orders(self.job, place, os.getpid(), self.listener.getsockname()[1], listener))

    def kill(self) -> None:
        with _interrupts_blocked():
            for process in self.processes:
                process.kill()
            for process in self.processes:
                process.wait()
        for pipe in self.pipes:
            pipe.close()


@contextlib.contextmanager
def _interrupts_blocked() -> Iterator[None]:
    """A child inherits the mask, so Ctrl-C reaches only the launcher, even while a rank is starting."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _supervise(ranks: _Ranks, report: Report) -> None:
    """Returns when all ranks have finished, or raises the cause of the job's failure.

    A mistake, a bug or a death is a cause. A RunError may be only its echo, so the others get a moment.
    """
    run_errors: dict[int, str] = {}
    deadline: float | None = None
    while ready := ranks.pipes and wait(ranks.pipes, deadline and deadline - time.monotonic()):
        for pipe in [pipe for pipe in ranks.pipes if pipe in ready]:
            rank = ranks.pipes[pipe]
            try:
                event, data = pipe.recv()
            except (EOFError, OSError):
                del ranks.pipes[pipe]
                _check_exit(rank, ranks.processes[rank].wait())
                continue
            if event == "mistake":
                raise UserError(data)
            if event == "bug":
                raise RunError(f"rank {rank} failed unexpectedly:\n{data}")
            if event == "failure":
                del ranks.pipes[pipe]
                run_errors[rank] = data
                deadline = deadline or time.monotonic() + _GRACE_SECONDS
            elif event == "connecting":
                ranks.start(up_to=ranks.size)
            else:
                report(event, data)
    if run_errors:
        raise RunError(_summarize(run_errors, silent=sorted(ranks.pipes.values())))


def _check_exit(rank: int, code: int) -> None:
    if code > 0:
        raise RunError(f"rank {rank} exited with code {code}.")
    if code == -signal.SIGKILL:
        raise RunError(f"rank {rank} was killed (SIGKILL), by a user or by the system for lack of memory.")
    if code < 0:
        raise RunError(f"rank {rank} died of signal {-code} ({signal.strsignal(-code)}).")


def _summarize(run_errors: dict[int, str], silent: list[int]) -> str:
    first_to_say = {message: rank for rank, message in reversed(run_errors.items())}
    if len(first_to_say) == 1 and not silent:
        return next(iter(first_to_say))
    lines = [
        f"rank {rank}: {message}" for rank, message in run_errors.items() if first_to_say[message] == rank
    ]
    if silent:
        lines.append(f"no word from rank {', '.join(map(str, silent))}")
    return "\n  ".join(lines)


def rank_main() -> None:
    """The program of a started rank."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    pipe = Connection(int(sys.argv[2]))
    try:
        orders: _Orders = pipe.recv()
    except (EOFError, OSError):
        return
    if os.getppid() != orders.launcher:  # It died before the kernel was asked to pass that on.
        return
    try:
        threads = take_cores(orders.place, orders.job.threads)
        from fullbore import rank

        store = functools.partial(_open_store, orders)
        rank.train(orders.job, orders.place, threads, store, lambda event, data: pipe.send((event, data)))
    except Exception as error:
        pipe.send(_describe(error))
        # Rank 0's exit would take the store from under ranks that have their own failure to tell.
        signal.pause()


def _describe(error: Exception) -> tuple[str, str]:
    if isinstance(error, UserError):
        return "mistake", str(error)
    if isinstance(error, RunError | OSError):
        return "failure", str(error)
    return "bug", "".join(traceback.format_exception(error)).rstrip()


def _open_store(orders: _Orders, place: Place, timeout: timedelta) -> "Store":
    from torch.distributed import TCPStore

    # Left to bind a socket itself, the store would listen on every interface.
    return TCPStore(
        _LOOPBACK,
        orders.port,
        is_master=place.rank == 0,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=orders.listener,
    )
