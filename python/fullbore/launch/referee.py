"""Listens to all members until the inquest has a verdict, and tells them of it."""

import dataclasses
import functools
import selectors
import socket
from collections.abc import Callable
from typing import Any, cast

from fullbore.ending import FAILURE, Ending
from fullbore.job import Event, Report
from fullbore.launch.inquest import Inquest
from fullbore.launch.line import BEAT_SECONDS, Clock, Line

_ROUND_SECONDS = BEAT_SECONDS / 5  # Between two looks at the evidence.
LATECOMER_SECONDS = 10.0  # So long a verdict is kept for ranks that have not joined yet.
_FAREWELL_SECONDS = 1.0


class Referee:
    def __init__(
        self,
        size: int,
        timeout: float,
        report: Report = lambda event, fields: None,
        explain_death: Callable[[int], str] = lambda rank: "died",
    ) -> None:
        self._inquest = Inquest(size, timeout)
        self._report = report
        self._explain_death = explain_death
        self._clock = Clock()
        self._selector = selectors.DefaultSelector()
        self._lines: dict[int, Line] = {}  # Those that are open.
        self._logs: dict[int, int | None] = {}  # Of every rank that has joined. See `add`.
        self._door: socket.socket | None = None
        self._overruled = False

    def add(self, rank: int, line: Line, host: str = "", log: int | None = None) -> None:
        """Of the ranks whose output goes to one `log`, one prints the verdict. None does without a log."""
        self._lines[rank] = line
        self._logs[rank] = log
        self._inquest.joined(rank, host, self._clock.now())
        self._selector.register(line, selectors.EVENT_READ, functools.partial(self._hear, rank))

    def open_door(self, door: socket.socket, job_name: str, welcome: dict[str, Any]) -> None:
        """Lets the ranks join by themselves. Each must know the job's name, and gets `welcome`."""
        for rank in range(self._inquest.size):
            self._inquest.expect(rank, self._clock.now())

        def accept() -> None:
            line = Line(door.accept()[0])
            greet = functools.partial(self._greet, line, job_name, welcome)
            self._selector.register(line, selectors.EVENT_READ, greet)

        self._door = door
        self._selector.register(door, selectors.EVENT_READ, accept)

    def preside(self) -> Ending:
        while not self._overruled:
            if verdict := self._inquest.verdict(self._clock.now()):
                return verdict
            self._listen()
        return Ending(FAILURE)  # This process was frozen, and another has said so.

    def pronounce(self, verdict: Ending) -> None:
        """Returns when the members have hung up: a line that is closed first may lose what it carries."""
        start = self._clock.now()
        told: set[int] = set()
        informed_logs: set[int | None] = {None}
        while True:
            now = self._clock.now()
            responsive = set(self._inquest.responsive(now))
            for rank in sorted(self._lines.keys() - told, key=lambda rank: (rank not in responsive, rank)):
                speak = self._logs[rank] not in informed_logs
                self._lines[rank].send("verdict", dataclasses.asdict(verdict) | {"speak": speak})
                informed_logs.add(self._logs[rank])
                told.add(rank)
            patience = LATECOMER_SECONDS if self._door else _FAREWELL_SECONDS
            if now - start > patience or not (self._door or responsive & self._lines.keys()):
                return
            self._listen()

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            cast(Line | socket.socket, key.fileobj).close()
        self._selector.close()

    def _listen(self) -> None:
        end = self._clock.now() + _ROUND_SECONDS
        while (left := end - self._clock.now()) > 0:
            for key, _ in self._selector.select(left):
                if key.fd in self._selector.get_map():  # An earlier one may have closed the door.
                    key.data()

    def _greet(self, line: Line, job_name: str, welcome: dict[str, Any]) -> None:
        if (messages := line.receive()) == []:
            return
        self._selector.unregister(line)
        hello = messages[0][1] if messages else {}
        if hello.get("job") != job_name:
            line.close()
        elif problem := self._objection(hello["rank"], hello["size"]):
            line.send("refusal", {"problem": problem})
            line.close()
        else:
            line.send("welcome", welcome)
            self.add(hello["rank"], line, hello["host"], hello["log"])
        if self._door and len(self._logs) == self._inquest.size:
            self._selector.unregister(self._door)
            self._door.close()
            self._door = None

    def _objection(self, rank: int, size: int) -> str | None:
        if size != self._inquest.size:
            return f"has {self._inquest.size} ranks"
        return f"has a rank {rank} already" if rank in self._logs else None

    def _hear(self, rank: int) -> None:
        line = self._lines[rank]
        if (messages := line.receive()) is None:
            self._selector.unregister(self._lines.pop(rank))
            line.close()
            self._inquest.died(rank, self._explain_death(rank), self._clock.now())
        for kind, fields in messages or []:
            if kind == "pulse":
                self._inquest.pulse(rank, fields["activity"], self._clock.now())
                line.send("pulse")
            elif kind == "finished":
                self._inquest.finished(rank, Ending(**fields))
            elif kind == "failed":
                self._inquest.failed(rank, Ending(**fields), self._clock.now())
            elif kind == "overruled":
                self._overruled = True
            else:
                self._report(cast(Event, kind), fields)
