"""Reads from the environment which job a launcher has made this process a rank of."""

import contextlib
import os
import re
import socket
import struct
from dataclasses import dataclass

from fullbore.errors import UserError
from fullbore.place import LOOPBACK, Place

_FIRST_SLURM_PORT = 20000  # Ten thousand from here lie below those that the kernel hands out.
_SLURM_PSEUDO_STEPS = 0xFFFFFFF0  # From here on: the batch script, salloc's shell and the like.


@dataclass(frozen=True)
class Launcher:
    place: Place
    host: str  # Rank 0's.
    port: int | None  # None on one host, where a socket can be named after the job.
    job_name: str = ""
    agent: tuple[str, int] | None = None  # torchrun's store. It has the port, so rank 0 must take another.
    is_parent: bool = True  # Not if a person or a script has set the variables, and may leave.


def find() -> Launcher | None:
    """Launchers nest, so the innermost wins. A job of one counts as none: it may start ranks of its own."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return _torchrun()
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        return _open_mpi()
    if "PMI_RANK" in os.environ and ("MPI_LOCALRANKID" in os.environ or not _in_slurm_step()):
        return _mpich()  # srun can set PMI_RANK too.
    if "SLURM_PROCID" in os.environ and _in_slurm_step():
        return _slurm()
    return None


def is_restart() -> bool:
    """Whether torchrun or Slurm has run this very command before."""
    return _number("TORCHELASTIC_RESTART_COUNT") + _number("SLURM_RESTART_COUNT") > 0


def first_host(node_list: str) -> str:
    """Of a list in Slurm's notation, such as rack[1-2]-node[03,07-09],login."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", node_list).partition(",")[0]


def _torchrun() -> Launcher | None:
    if (place := _place("RANK", "WORLD_SIZE", "LOCAL_RANK", log_per_host=True)) is None:
        return None
    host, port = os.environ.get("MASTER_ADDR"), _master_port()
    if not host or not port:
        raise UserError(
            "the environment has RANK and WORLD_SIZE, but not MASTER_ADDR and MASTER_PORT. "
            "Set all four, as torchrun does, or unset RANK to let Fullbore start the ranks."
        )
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return Launcher(place, host, port, is_parent="TORCHELASTIC_RUN_ID" in os.environ)
    on_one_host = _number("LOCAL_WORLD_SIZE") == place.size
    return Launcher(place, LOOPBACK if on_one_host else host, port=0, agent=(host, port))


def _open_mpi() -> Launcher | None:
    if (
        place := _place("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK")
    ) is None:
        return None
    job_name = os.environ.get("PMIX_NAMESPACE", "")
    return _mpi(place, "OMPI_COMM_WORLD_LOCAL_SIZE", job_name, "-x MASTER_ADDR=HOST -x MASTER_PORT=29500")


def _mpich() -> Launcher | None:
    if (place := _place("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID")) is None:
        return None
    return _mpi(place, "MPI_LOCALNRANKS", _hydra_proxy(), "-genv MASTER_ADDR HOST -genv MASTER_PORT 29500")


def _mpi(place: Place, local_size: str, job_name: str, flags: str) -> Launcher:
    host, port = os.environ.get("MASTER_ADDR"), _master_port()
    if host and port:
        return Launcher(place, host, port)
    if _number(local_size) == place.size:
        return Launcher(place, LOOPBACK, port, job_name or str(os.getppid()))
    raise UserError(
        "mpirun does not tell ranks on several hosts where to meet. "
        f"Give it `{flags}`, with the host of rank 0 and a port that is free there."
    )


def _hydra_proxy() -> str:
    """MPICH names no job, but one process on each host has made every rank's PMI socket."""
    with contextlib.suppress(KeyError, ValueError, OSError):
        descriptor = os.dup(int(os.environ["PMI_FD"]))
        with socket.socket(fileno=descriptor) as pmi:
            return str(struct.unpack("3i", pmi.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])
    return ""


def _in_slurm_step() -> bool:
    """A batch script has a rank and a size too, as has the shell of `srun --pty`, but neither has peers."""
    if "SLURM_PTY_PORT" in os.environ or _number("SLURM_STEP_ID") >= _SLURM_PSEUDO_STEPS:
        return False
    return "SLURM_STEP_ID" in os.environ or "SLURM_STEP_NODELIST" in os.environ


def _slurm() -> Launcher | None:
    if (place := _place("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID")) is None:
        return None
    nodes = os.environ.get("SLURM_STEP_NODELIST", "")
    first = first_host(nodes)
    host = os.environ.get("MASTER_ADDR") or (LOOPBACK if nodes and first == nodes else first)
    if not host:
        raise UserError("srun has set no SLURM_STEP_NODELIST. Set MASTER_ADDR to the host of rank 0.")
    job, step = _number("SLURM_JOB_ID"), _number("SLURM_STEP_ID")
    port = _master_port() or _FIRST_SLURM_PORT + (job + 1009 * step) % 10000
    return Launcher(place, host, port, job_name=f"{job}.{step}")


def _place(rank_name: str, size_name: str, local_name: str, *, log_per_host: bool = False) -> Place | None:
    rank, size, local_rank = _number(rank_name), _number(size_name, 1), _number(local_name)
    if size == 1:
        return None
    if rank >= size:
        raise UserError(f"the environment has {rank_name}={rank}, which is not below {size_name}={size}.")
    return Place(rank, size, local_rank, log=rank - local_rank if log_per_host else 0)


def _master_port() -> int | None:
    if (port := _number("MASTER_PORT")) >= 2**16:
        raise UserError(f"the environment has MASTER_PORT={port}, which is not a port.")
    return port or None


def _number(variable: str, default: int = 0) -> int:
    text = os.environ.get(variable) or str(default)
    if not text.isdecimal():
        raise UserError(f"the environment has {variable}={text}, which is not a whole number.")
    return int(text)
