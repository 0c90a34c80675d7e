"""SIGTERM and Ctrl-C: a run that trains is asked to save and stop, and any other exits at once."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

from fullbore.ending import Ending
from fullbore.job import Controls

STOPPING = (signal.SIGINT, signal.SIGTERM)
_ECHO_SECONDS = 0.25  # Wrappers such as `timeout` pass on a signal that has reached us already.


@contextlib.contextmanager
def handled(
    controls: Controls, on_request: Callable[[int], None], exit_now: Callable[[Ending], None]
) -> Iterator[None]:
    """Both callbacks run on a thread of their own. `on_request` hears of the signal that asks for a stop."""
    first_at = 0.0

    def on_signal(number: int) -> None:
        nonlocal first_at
        if controls.request_stop is None:
            exit_now(Ending.interrupted(number))
        elif controls.signal is None:
            first_at = time.monotonic()
            controls.signal = number
            controls.request_stop()
            on_request(number)
        elif number == signal.SIGINT and time.monotonic() - first_at > _ECHO_SECONDS:
            exit_now(Ending.interrupted(number))

    with _forwarded(on_signal):
        yield


@contextlib.contextmanager
def _forwarded(on_signal: Callable[[int], None]) -> Iterator[None]:
    """Python runs handlers on the main thread, which may be in C++. Its wake-up pipe is written at once."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def listen() -> None:
        with open(reader, "rb", buffering=0) as numbers:
            while number := numbers.read(1):
                if number[0] in STOPPING:
                    on_signal(number[0])

    listener = threading.Thread(target=listen, name="signals", daemon=True)
    listener.start()
    with contextlib.ExitStack() as restore:
        restore.callback(listener.join)
        restore.callback(os.close, writer)
        restore.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        for number in STOPPING:
            restore.callback(signal.signal, number, signal.signal(number, lambda *_: None))
            signal.siginterrupt(number, False)  # The engine's system calls go on.
        yield


@contextlib.contextmanager
def blocked() -> Iterator[None]:
    """A process that is started meanwhile inherits this, and can unblock them when it is ready."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
