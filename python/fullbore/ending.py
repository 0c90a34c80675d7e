"""How a command ends: an exit code and at most one message."""

import os
import signal
import sys
import traceback
from dataclasses import dataclass
from typing import NoReturn, TextIO

from fullbore.errors import RunError, UserError

SUCCESS = 0
FAILURE = 1
MISTAKE = 2
SIGNALLED = 128  # Plus the signal's number.


@dataclass
class Ending(Exception):  # It is raised where the command is to end with it.
    code: int = SUCCESS
    message: str = ""

    @staticmethod
    def of(error: BaseException) -> "Ending":
        if isinstance(error, Ending):
            return error
        if isinstance(error, UserError):
            return Ending(MISTAKE, str(error))
        if isinstance(error, BrokenPipeError):
            return Ending(SIGNALLED + signal.SIGPIPE)
        if isinstance(error, RunError | OSError):
            return Ending(FAILURE, str(error))
        if isinstance(error, KeyboardInterrupt):
            return Ending.interrupted(signal.SIGINT)
        return Ending(
            FAILURE, "an unexpected failure:\n" + "".join(traceback.format_exception(error)).rstrip()
        )

    @staticmethod
    def interrupted(number: int) -> "Ending":
        return Ending(SIGNALLED + number, "interrupted")

    @property
    def is_error(self) -> bool:
        return self.code in (FAILURE, MISTAKE)

    def announce(self) -> None:
        if self.message:
            tell(f"error: {self.message}" if self.is_error else self.message)

    def exit_now(self) -> NoReturn:
        """From any thread, whatever the others are doing."""
        os._exit(self.code)


def tell(text: str) -> None:
    """In one write, so that a launcher cannot mix it with other output."""
    try:
        sys.stderr.write(f"fullbore: {text}\n")
        sys.stderr.flush()
    except OSError:
        silence(sys.stderr)


def silence(stream: TextIO) -> None:
    """For a stream that nothing reads any more. Python flushes it once more at exit."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
