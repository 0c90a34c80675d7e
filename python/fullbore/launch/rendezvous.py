"""How ranks that a launcher has started find the referee, which rank 0 runs."""

import contextlib
import dataclasses
import hashlib
import ipaddress
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

from fullbore.errors import RunError, UserError
from fullbore.launch.launchers import Launcher
from fullbore.launch.line import Line
from fullbore.launch.referee import Referee
from fullbore.place import LOOPBACK

if TYPE_CHECKING:
    from torch.distributed import Store

_KEY = "fullbore/referee"
_AGENT_SECONDS = 60  # Its store was up before this process started.
_CONNECT_SECONDS = 5.0
_RETRY_SECONDS = 0.1


class Arrival(NamedTuple):
    line: Line
    own_address: str
    leaders_address: str
    store_port: int
    store_listener: int | None = None  # These two are rank 0's.
    referee: threading.Thread | None = None


def arrive(launcher: Launcher, timeout: float, patience: float) -> Arrival:
    """`timeout` is the job's, and `patience` how many seconds rank 0 gets to open its door."""
    agent = _agents_store(*launcher.agent) if launcher.agent else None
    if launcher.place.rank > 0:
        return _dial((lambda: _look_up(launcher, agent)) if agent else (lambda: launcher), patience)

    door = _listen(launcher)
    if agent:
        launcher = dataclasses.replace(launcher, port=door.getsockname()[1], job_name=secrets.token_hex(8))
        agent.set(_KEY, f"{launcher.port} {launcher.job_name}")
    store = _listen(dataclasses.replace(launcher, port=0))
    referee = Referee(launcher.place.size, timeout)
    referee.open_door(door, launcher.job_name, {"store_port": store.getsockname()[1]})
    thread = threading.Thread(target=_referee, args=[referee], name="referee", daemon=True)
    thread.start()
    return _dial(lambda: launcher, patience)._replace(store_listener=store.detach(), referee=thread)


def _referee(referee: Referee) -> None:
    with contextlib.closing(referee):
        referee.pronounce(referee.preside())


def _agents_store(host: str, port: int) -> "Store":
    from torch.distributed import TCPStore

    try:
        return TCPStore(host, port, timeout=timedelta(seconds=_AGENT_SECONDS))
    except RuntimeError:
        raise RunError(f"cannot reach torchrun's store at {host}, port {port}.") from None


def _look_up(launcher: Launcher, agent: "Store") -> Launcher:
    """After a restart the store may still tell of the last referee, which no longer answers.

    torchrun's count of restarts cannot tell the two apart, since each host keeps its own.
    """
    try:
        if not agent.check([_KEY]):
            raise ConnectionError(0, "it has not started")
        port, job_name = agent.get(_KEY).decode().split()
    except RuntimeError:
        raise RunError("torchrun has ended on the host of rank 0 before the ranks had met.") from None
    return dataclasses.replace(launcher, port=int(port), job_name=job_name)


def _socket_name(launcher: Launcher) -> str:
    """It is in no file system, and goes with its process."""
    return f"\0fullbore-{os.getuid()}-{hashlib.sha256(launcher.job_name.encode()).hexdigest()[:16]}"


def _listen(launcher: Launcher) -> socket.socket:
    """On every interface only if other hosts need it: they may know this one by any of its addresses."""
    try:
        if launcher.port is None:
            return socket.create_server(
                _socket_name(launcher), family=socket.AF_UNIX, backlog=socket.SOMAXCONN
            )
        host = _loopback(launcher.host) or ""
        both = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
        return socket.create_server(
            (host, launcher.port), family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN
        )
    except OSError as error:
        raise UserError(
            f"rank 0 cannot listen at {_describe(launcher)}: {os.strerror(error.errno or 0)}. "
            "Set MASTER_PORT to a free port."
        ) from None


def _loopback(host: str) -> str | None:
    with contextlib.suppress(ValueError):
        return host if ipaddress.ip_address(host).is_loopback else None
    return LOOPBACK if host == "localhost" else None


def _dial(locate: Callable[[], Launcher], seconds: float) -> Arrival:
    deadline = time.monotonic() + seconds
    where = ""
    while True:
        try:
            launcher = locate()
            where = f" at {_describe(launcher)}"
            return _greet(launcher, seconds)
        except OSError as error:
            if time.monotonic() > deadline:
                reason = error.strerror or error
                raise RunError(f"cannot reach rank 0{where} within {seconds:g} s: {reason}.") from None
        time.sleep(_RETRY_SECONDS)


def _greet(launcher: Launcher, patience: float) -> Arrival:
    place = launcher.place
    with contextlib.ExitStack() as unless_welcome:
        if launcher.port is None:
            connection = unless_welcome.enter_context(socket.socket(socket.AF_UNIX))
            connection.connect(_socket_name(launcher))
            addresses = LOOPBACK, LOOPBACK
        else:
            address = _loopback(launcher.host) or launcher.host, launcher.port
            connection = unless_welcome.enter_context(socket.create_connection(address, _CONNECT_SECONDS))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            addresses = connection.getsockname()[0], connection.getpeername()[0]

        connection.settimeout(patience)
        line = Line(connection)
        hello = {"job": launcher.job_name, "rank": place.rank, "size": place.size, "log": place.log}
        line.send("hello", hello | {"host": socket.gethostname()})
        kind, fields = line.receive_one() or ("", {})
        if kind == "refusal":
            raise UserError(
                f"this is rank {place.rank} of {place.size}, but the job at {_describe(launcher)} "
                f"{fields['problem']}. Check the launcher's variables, and that no other job has that port."
            )
        if kind != "welcome":
            raise ConnectionError(0, "what listens there is not this job")
        unless_welcome.pop_all()
        return Arrival(line, *addresses, fields["store_port"])


def _describe(launcher: Launcher) -> str:
    return "its socket on this host" if launcher.port is None else f"{launcher.host}, port {launcher.port}"
