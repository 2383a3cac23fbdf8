"""Errors whose messages are written for users: each names the cause and the remedy."""

from typing import TypedDict


class OmtsegError(Exception):
    """A failure that a user can act on. The command line prints it without a traceback."""


class InputError(OmtsegError, ValueError):
    """A file, a folder or a setting cannot be used as it is."""


class MapError(OmtsegError, ValueError):
    """No valid brain-to-cube map could be made for this density."""


class Failure(TypedDict):
    """One case that could not be used, and why."""

    case: str
    message: str
