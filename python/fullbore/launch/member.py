"""A rank's end of the line: shows that the rank lives, tells how its work ended, and awaits the verdict."""

import dataclasses
import selectors
import threading
import time
from collections.abc import Callable

from fullbore.ending import FAILURE, Ending
from fullbore.job import Controls
from fullbore.launch.inquest import SILENCE, describe_waiting
from fullbore.launch.line import BEAT_SECONDS, Clock, Line, allowed_silence
from fullbore.place import Place

_INTERRUPT_SECONDS = 2.0  # The referee gets so long to end all ranks with one message.


class Member:
    def __init__(
        self,
        line: Line,
        place: Place,
        timeout: float,
        leave: Callable[[Ending, bool], None],
        on_beat: Callable[[float], None] = lambda allowed_silence: None,
    ) -> None:
        """`timeout` is for the referee's silence, and so for rank 0's. `leave` hears whether to print the
        ending, and ends the process from any thread, since the work may never return.
        """
        self.controls = Controls(on_new_phase=self._beat)
        self._line = line
        self._place = place
        self._timeout = timeout
        self._leave = leave
        self._on_beat = on_beat
        self._beating = threading.Lock()

    def run(self, work: Callable[[], Ending]) -> None:
        """Returns once every rank has succeeded."""
        watcher = threading.Thread(target=self._watch, name="member", daemon=True)
        watcher.start()
        try:
            ending = work()
        except Exception as error:
            self._tell("failed", Ending.of(error))
            watcher.join()  # The error keeps the work's objects alive. Their end would fail other ranks.
        else:
            self._tell("finished", ending)
            watcher.join()

    def interrupt(self, ending: Ending) -> None:
        """Ends the job without waiting for the work."""
        self._tell("failed", ending)
        time.sleep(_INTERRUPT_SECONDS)
        self._leave(ending, self._is_deputy)

    @property
    def _is_deputy(self) -> bool:
        """Whether it is for this rank to speak when rank 0 cannot."""
        return self._place.rank in (1, self._place.log)

    def _activity(self) -> str | None:
        return self.controls.activity() if self.controls.activity else None

    def _allowed_silence(self) -> float:
        return allowed_silence(self._timeout, starting=self.controls.activity is None)

    def _beat(self, *, pulse: bool = True) -> None:
        with self._beating:
            self._on_beat(self._allowed_silence())
            if pulse:
                self._line.send("pulse", {"activity": self._activity()})

    def _tell(self, kind: str, ending: Ending) -> None:
        self._beat()
        self._line.send(kind, dataclasses.asdict(ending))

    def _watch(self) -> None:
        verdict, speak = self._await_verdict()
        self._line.close()
        if verdict.code != 0:
            self._leave(verdict, speak)

    def _await_verdict(self) -> tuple[Ending, bool]:
        clock = Clock()
        heard_at = next_beat = 0.0
        answered = True  # No pulses pile up before a referee that does not read them.
        with selectors.DefaultSelector() as selector:
            selector.register(self._line, selectors.EVENT_READ)
            while True:
                if clock.now() >= next_beat:
                    next_beat = clock.now() + BEAT_SECONDS
                    self._beat(pulse=answered)
                    answered = False
                if selector.select(next_beat - clock.now()):
                    if (messages := self._line.receive()) is None:
                        return self._blame_leader("died.")
                    heard_at, answered = clock.now(), True
                    for kind, fields in messages:
                        if kind == "verdict":
                            return Ending(fields["code"], fields["message"]), fields["speak"]
                elif clock.now() - heard_at > (allowed := self._allowed_silence()):
                    self._line.send("overruled")  # mpirun wakes a stopped rank before it ends it.
                    return self._blame_leader(f"gave no sign of life for {allowed:g} s: {SILENCE}.")

    def _blame_leader(self, deed: str) -> tuple[Ending, bool]:
        waiting = describe_waiting({self._activity() or "start-up": [self._place.rank]})
        return Ending(FAILURE, f"rank 0 {deed}{waiting}"), self._is_deputy
