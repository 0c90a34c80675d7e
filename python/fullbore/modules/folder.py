"""The folder `out`. The engine touches nothing in it but `checkpoints`."""

import contextlib
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fullbore.errors import UserError
from fullbore.launch import launchers
from fullbore.meeting import Meeting
from fullbore.modules import keywords
from fullbore.output import Lock, Output
from fullbore.place import name_ranks


class Folder:
    """Finds at the start what would otherwise fail the first save, and keeps other runs out."""

    def __init__(self, settings: Mapping[str, Any], meeting: Meeting) -> None:
        self._output = Output(
            Path(settings["out"]),
            settings.get("overwrite", False),
            settings.get("resume", False),
            restarted=launchers.is_restart(),
        )
        self._leads = meeting.place.rank == 0
        self._lock = Lock(self._output.folder)
        self.close = weakref.finalize(self, self._lock.close)
        try:
            self._claim_together(meeting)
        except BaseException:
            self.close()
            raise

    def clear(self) -> None:
        """Or a run that is cut off before its first save would resume the run that it replaces."""
        if self._leads and self._output.overwrite and self._output.checkpoints.exists():
            with tempfile.TemporaryDirectory(prefix=".removed-", dir=self._output.folder) as trash:
                self._output.checkpoints.rename(Path(trash, "checkpoints"))  # All of them at once.

    def _claim_together(self, meeting: Meeting) -> None:
        with contextlib.ExitStack() as stack:
            mark = problem = None
            if self._leads:
                try:
                    self._claim()
                    mark = stack.enter_context(self._output.marked())
                except UserError as error:
                    problem = str(error)
                except OSError as error:
                    problem = f"cannot write in {self._output.folder}: {error.strerror}."
            mark, problem = meeting.exchange("claimed", [mark, problem], ranks=[0])[0]
            sees_mark = meeting.exchange("looked", problem is None and self._output.has_mark(mark))
        if problem is not None:
            raise UserError(problem)
        if apart := [rank for rank, sees in enumerate(sees_mark) if not sees]:
            raise UserError(
                f"out is another folder for {name_ranks(apart)} than for rank 0. "
                "Checkpoints need a file system that all hosts share."
            )

    def _claim(self) -> None:
        output = self._output
        try:
            output.check_restart()
        except UserError as error:
            raise UserError(keywords.without_dashes(str(error))) from None
        output.create()
        try:
            self._lock.take()
        except UserError:
            raise UserError(
                f"another run is writing to {output.folder}. Give another out, or close() its engine."
            ) from None
        if not (output.resume or output.overwrite) and any(output.checkpoints.glob("*")):
            raise UserError(
                f"{output.folder} holds checkpoints. Give resume=True, overwrite=True or another out."
            )
