"""`fullbore train`."""

import contextlib
from pathlib import Path
from typing import Any

from fullbore import dispatch
from fullbore.launch import launchers
from fullbore.output import Output
from fullbore.progress import Display


def run(given: dict[str, Any]) -> None:
    """Trains with the options that `options.gather` returns."""
    launcher = launchers.find()
    output = Output(
        Path(given["out"]), given.get("overwrite", False), given.get("resume", False), launchers.is_restart()
    )
    with contextlib.closing(Display(quiet=launcher is not None and launcher.place.rank > 0)) as display:
        dispatch.run(given, output, launcher, display)
        display.say(f"Saved the model in {output.model}")
