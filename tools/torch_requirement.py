"""A plug-in for scikit-build-core that requires one release of torch, both to build and to run.

That is the release that FULLBORE_TORCH names, or else the one in the environment being installed into,
or else the default.
"""

import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

DEFAULT_RELEASE = "2.13.0"


def get_requires_for_dynamic_metadata(settings: Mapping[str, Any]) -> list[str]:
    return [requirement()]


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    return {"dependencies": [requirement(), *settings["other-dependencies"]]}


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    """A source distribution must not promise the release of the machine that made it."""
    return {"dependencies": True}


def requirement(python: str = sys.executable) -> str:
    version = os.environ.get("FULLBORE_TORCH") or _installed_version(python) or DEFAULT_RELEASE
    return f"torch=={version.partition('+')[0]}"  # Any build of the release will do: +cpu, +cu130.


def _installed_version(python: str) -> str:
    # pip isolates a build by running the target's own Python under variables that -E ignores.
    program = "import importlib.metadata as m; print(m.version('torch'))"
    return subprocess.run([python, "-E", "-c", program], capture_output=True, text=True).stdout.strip()
