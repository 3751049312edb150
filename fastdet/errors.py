"""Errors that the user can mend."""


class FastdetError(Exception):
    """A problem with the user's files or settings. Its message names the cause and needs no traceback."""
