"""What a call can raise. docs/errors.md says what each leaves behind."""

from collections.abc import Iterable


class Error(RuntimeError):
    """A call failed. `ranks` are the world ranks that the message is about."""

    __module__ = "rankwire"

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class Invalid(Error, ValueError):
    """An argument or a setting is wrong. The group still works."""

    __module__ = "rankwire"


class OutOfMemory(Error):
    """An allocation does not fit. The group still works."""

    __module__ = "rankwire"


class NoGpu(Error):
    """GPU work was asked for, and there is no GPU."""

    __module__ = "rankwire"


class Refused(Error):
    """Another rank could not make the call, so none did. The group still works."""

    __module__ = "rankwire"


class Mismatch(Error):
    """Two ranks made different calls."""

    __module__ = "rankwire"


class Gone(Error):
    """A rank that the call needs will never come."""

    __module__ = "rankwire"


class Timeout(Error):
    """A wait outlasted the timeout that was set."""

    __module__ = "rankwire"


# These only say that another rank has failed, whose own exception is the cause.
ECHOES = (Gone, Refused)


class Unusable(Exception):
    """What is wrong with an argument, in words that follow its name."""
