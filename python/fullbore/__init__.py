"""Fullbore trains language models through zero-bubble pipelines.

The `fullbore` command and the names in `__all__` are public. The other modules may change in any release.
"""

import importlib
from typing import TYPE_CHECKING

from fullbore.compatibility import require_matching_torch
from fullbore.errors import RunError, UserError

__all__ = ["AdamW", "Engine", "EvalResult", "RunError", "StepResult", "UserError", "__version__", "placed"]
__version__ = "0.1.0"

# These import torch, which takes seconds, so each waits for its first use.
_MODULE_OF = {
    "AdamW": "optimizer",
    "Engine": "modules.engine",
    "EvalResult": "modules.results",
    "StepResult": "modules.results",
    "placed": "modules.blocks",
}

if TYPE_CHECKING:
    from fullbore.modules.blocks import placed
    from fullbore.modules.engine import Engine
    from fullbore.modules.results import EvalResult, StepResult
    from fullbore.optimizer import AdamW
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'fullbore' has no attribute {name!r}")
        return getattr(importlib.import_module(f"fullbore.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return __all__


require_matching_torch()
