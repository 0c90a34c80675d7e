"""Fullbore trains language models through zero-bubble pipelines.

The `fullbore` command and the names in `__all__` are public. The other modules may change in any release.
"""

from fullbore.compatibility import require_matching_torch
from fullbore.errors import RunError, UserError

__all__ = ["RunError", "UserError", "__version__"]
__version__ = "0.1.0"

require_matching_torch()
