"""The two ways in which a run fails. The native modules raise these too."""


class UserError(Exception):
    """A mistake in flags or files. The message names the cause and, where there is one, the fix."""


class RunError(Exception):
    """A failure that the input did not cause, such as a rank that died or a loss that stays infinite."""
