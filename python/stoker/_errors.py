"""One exception for each error code of the client library, which raises them by name."""


class Error(Exception):
    """The base of every error that Stoker raises."""

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "stoker"


Error.__module__ = "stoker"


class Internal(Error):
    """Stoker has a bug."""


class InvalidArgument(Error, ValueError):
    """The call is wrong as it stands, so repeating it will fail again."""


class NotFound(Error):
    """What was named does not exist."""


class AlreadyExists(Error):
    """What was named exists, or someone else holds it."""


class PermissionDenied(Error):
    """This user or key lacks the right to do that."""


class Unsupported(Error):
    """The request is valid, but this release or this machine cannot carry it out."""


class Overloaded(Error):
    """A queue or budget is full; the call may work later."""


class OutOfMemory(Error):
    """Memory or a memory quota ran out."""


class Timeout(Error):
    """No answer came in time. The work may still happen."""


class Unavailable(Error):
    """The daemon is not there, or died during the call."""


class Cancelled(Error):
    """The caller gave up."""


class Corrupt(Error):
    """Stored bytes failed their check."""


class StorageError(Error):
    """The file system failed, or is full."""


class CompileError(Error):
    """The compiler rejected the source."""


class KernelFault(Error):
    """A kernel crashed. The device and its tensors can still be used."""


class DeviceLost(Error):
    """The device is broken, or the agent that owned it has ended."""


class Outage(Overloaded):
    """An object store cannot be reached for now. The same call may work later."""
