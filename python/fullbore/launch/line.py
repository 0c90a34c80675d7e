"""The line between a member and the referee, and the times that both keep."""

import contextlib
import json
import socket
import threading
import time
from typing import Any

Message = tuple[str, dict[str, Any]]  # Its kind and its fields.

BEAT_SECONDS = 0.25  # A member sends a pulse so often.
MOST_MESSAGE_BYTES = 1 << 24
_START_UP_SECONDS = 60.0  # Importing torch can keep a rank's other threads from running.


def allowed_silence(timeout: float, *, starting: bool) -> float:
    return max(timeout, _START_UP_SECONDS if starting else 4 * BEAT_SECONDS)


class Line:
    """Carries messages as lines of JSON. Any thread may send, and one receives."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._sending = threading.Lock()
        self._unfinished = b""

    def fileno(self) -> int:
        return self.connection.fileno()

    def close(self) -> None:
        self.connection.close()

    def send(self, kind: str, fields: dict[str, Any] | None = None) -> None:
        """That the other end is gone shows when receiving."""
        with self._sending, contextlib.suppress(OSError):
            self.connection.sendall(json.dumps([kind, fields or {}]).encode() + b"\n")

    def receive(self, most_bytes: int = 1 << 16) -> list[Message] | None:
        """What has arrived, once the line is readable. None if the other end is gone, or is none of ours."""
        try:
            if not (arrived := self.connection.recv(most_bytes)):
                return None
            *lines, self._unfinished = (self._unfinished + arrived).split(b"\n")
            if len(self._unfinished) > MOST_MESSAGE_BYTES:
                return None
            return [(kind, dict(fields)) for kind, fields in map(json.loads, lines)]
        except (OSError, ValueError, TypeError, RecursionError):
            return None

    def receive_one(self) -> Message | None:
        """Waits for a message, and leaves the line readable if another follows."""
        while (messages := self.receive(most_bytes=1)) == []:
            pass
        return messages[0] if messages else None


class Clock:
    """Stands still while this process is stopped, since the whole job may have been. Read it every beat."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._last_read = time.monotonic()

    def now(self) -> float:
        before, self._last_read = self._last_read, time.monotonic()
        self._seconds += min(self._last_read - before, 4 * BEAT_SECONDS)
        return self._seconds
