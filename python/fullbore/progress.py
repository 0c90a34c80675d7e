"""Shows a run as it goes: a live line on a terminal, and plain lines anywhere else."""

import collections
import math
import signal
import sys
from datetime import timedelta
from typing import Any, NoReturn

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from fullbore.ending import Ending, silence, tell
from fullbore.job import Event

_RECENT_STEPS = 20  # Speed and time left are averaged over these.
_LINES_ON_A_TERMINAL = 10  # So many steps stay on the screen, to show the course of the loss.
_LINES_IN_A_LOG = 1000


class Display:
    def __init__(self, *, quiet: bool = False) -> None:
        # File names and model names are printed, and must not be read as markup.
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._quiet = quiet
        self._bar: Progress | None = None
        self._stopping = False
        self._first_step = 1
        self._steps = 0
        self._recent: collections.deque[float] = collections.deque(maxlen=_RECENT_STEPS)

    def say(self, text: str) -> None:
        if self._bar is not None:
            self._console.print(text)
        elif not self._quiet:
            try:
                print(text, flush=True)
            except BrokenPipeError:
                # Ctrl-C also ends a program that reads our output, such as tee, and must still save the run.
                if not self._stopping:
                    raise
                silence(sys.stdout)

    def stopping(self, number: int) -> None:
        """Hears of the signal that has asked the run to stop."""
        self._stopping = True
        if number == signal.SIGINT and not self._quiet:
            tell("saving a checkpoint at the end of this step. A second Ctrl-C exits at once.")

    def exit_now(self, ending: Ending) -> NoReturn:
        self.close()
        ending.announce()
        ending.exit_now()

    def report(self, event: Event, data: dict[str, Any]) -> None:
        for warning in data.get("warnings", []):
            tell(f"warning: {warning}")
        if event == "started":
            self._start(data)
        elif event == "stepped":
            self._step(data)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()

    def _start(self, description: dict[str, Any]) -> None:
        self.say(_summary(description))
        self._steps = description["settings"]["steps"]
        if resumed_from := description.get("resumed_from", 0):
            self.say(f"Resume  from the checkpoint of step {resumed_from:,}")
        self._first_step = resumed_from + 1
        self._open_bar(self._steps, resumed_from)

    def _open_bar(self, total: int, completed: int) -> None:
        if sys.stdout.isatty() and self._console.is_interactive and not self._quiet:
            columns = MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}", markup=False)
            # It is redrawn after each step, so that no thread of ours competes with the ranks.
            self._bar = Progress(*columns, console=self._console, auto_refresh=False, transient=True)
            self._bar.add_task("", total=total, completed=completed)
            self._bar.start()
            self._console.show_cursor()  # A killed process could not bring it back.

    def _step(self, metrics: dict[str, Any]) -> None:
        step = metrics["step"]
        if step == self._first_step + 1:
            self._recent.clear()  # The first step pays for allocations.
        self._recent.append(metrics["seconds"])
        status = _status(metrics, sum(self._recent) / len(self._recent), self._steps - step)
        lines = _LINES_IN_A_LOG if self._bar is None else _LINES_ON_A_TERMINAL
        due = step in (self._first_step, self._steps) or step % math.ceil(self._steps / lines) == 0
        validation = f"  validation loss {_loss(metrics['val_loss'])}" if "val_loss" in metrics else ""
        if due or validation:
            self.say(f"step {step:>{len(str(self._steps))}}/{self._steps}  {status}{validation}")
        self._move_bar(step, status)

    def _move_bar(self, completed: int, status: str) -> None:
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=completed, description=status, refresh=True)


class EvaluationDisplay(Display):
    def __init__(self, *, quiet: bool) -> None:
        super().__init__(quiet=quiet)
        self.totals: dict[str, Any] = {}

    def report(self, event: Event, data: dict[str, Any]) -> None:
        super().report(event, data)
        if event == "evaluated":
            if not self.totals:
                self._open_bar(data["of"], 0)
            self.totals = data
            self._move_bar(data["samples"], f"loss {_loss(data['loss'])}")


def _loss(value: float | None) -> str:
    return f"{math.nan if value is None else value:.4f}"


def _summary(description: dict[str, Any]) -> str:
    settings = description["settings"]
    axes = {axis: settings[axis] for axis in ("pp", "dp", "tp") if settings.get(axis, 1) > 1}
    mesh = " x ".join(f"{axis} {size}" for axis, size in axes.items())
    layout = f"{mesh} over {description['transport']}, {settings['schedule']}"
    passes = settings["steps"] * settings["batch_size"] / description["samples"]
    return (
        f"Model   {description['parameters']:,} parameters in {settings['dtype']}\n"
        f"Data    {description['tokens']:,} tokens; {settings['steps']:,} steps of "
        f"{settings['batch_size']} x {settings['seq_len']} make {passes:.3g} passes\n"
        f"Layout  {layout if axes else 'one rank'}; {settings['device'].partition(':')[0]}, "
        f"threads a rank: {settings['threads']}"
    )


def _status(metrics: dict[str, Any], seconds_a_step: float, steps_left: int) -> str:
    loss = "skipped" if metrics["skipped"] or metrics["loss"] is None else f"loss {metrics['loss']:.4f}"
    speed = metrics["tokens"] / max(seconds_a_step, 1e-9)
    left = timedelta(seconds=round(seconds_a_step * steps_left))
    return f"{loss}  {speed:,.0f} tokens/s  {left} left  {max(metrics['peak_memory_bytes']) / 2**30:.2f} GiB"
