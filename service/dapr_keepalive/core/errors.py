"""The errors that this package raises on purpose. Each message is written for an operator."""

from collections.abc import Awaitable, Callable


class KeepaliveError(Exception):
    """This is the base of the package's errors. A message says what happened, to what, and what to do next."""


class SettingError(KeepaliveError):
    """A setting cannot be used. The message names it."""


class RosterError(KeepaliveError):
    """The roster cannot be read. An empty roster is not an error."""


class SidecarError(KeepaliveError):
    """The sidecar did not reply, or replied with an error."""

    send_control_request: Callable[[], Awaitable[object]] | None = None
    """It sends a request that is known to be valid to the same store or broker, and raises if that fails too."""


class SidecarStatusError(SidecarError):
    """The sidecar replied with an error status. `code` is Dapr's `errorCode`, or empty if the reply has none."""

    def __init__(self, description: str, *, status: int, code: str, dapr_message: str) -> None:
        super().__init__(description)
        self.status = status
        self.code = code
        self.dapr_message = dapr_message


class OutageError(KeepaliveError):
    """A handler cannot run until something other than its message has recovered, so the message uses no attempt."""


class UnsafeError(KeepaliveError):
    """The configuration of Dapr or of the app would make a worker lose messages or never receive them."""


class ConfigError(KeepaliveError):
    """A worker's configuration cannot be used."""


class InboxError(KeepaliveError):
    """A worker's stored messages cannot be changed as requested."""


class StoredDataError(KeepaliveError):
    """A value that the kit stores in an actor's state is missing, or is in a format that the kit cannot read."""


class ServiceError(KeepaliveError):
    """A running service did not reply to a command, or rejected it."""


class ServiceUnreachableError(ServiceError):
    """No connection to the service could be made, so it has not received the command."""


class SignalError(KeepaliveError):
    """A signal is broken or misconfigured."""


class UnknownWorkerError(KeepaliveError):
    """The worker does not exist, or is not in the roster. The message says why."""


class UnknownTypeError(KeepaliveError):
    """The actor type is not in the roster, and no host serves it with the kit."""


class UnknownKeyError(KeepaliveError):
    """The worker has no failed message with that key."""


class UnsupportedError(KeepaliveError):
    """The command needs the kit, which the actor type does not use."""


class BusyError(KeepaliveError):
    """The command conflicts with work that is in progress."""


class TooManySweepsError(KeepaliveError):
    """The number of unfinished sweeps is at its limit."""
