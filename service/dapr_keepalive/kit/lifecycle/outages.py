"""Distinguishes an outage from a request that a store or a broker will always refuse."""

from collections.abc import Awaitable, Callable, Hashable
from enum import Enum, auto
from http import HTTPStatus

from dapr_keepalive.core.errors import OutageError, SidecarError, SidecarStatusError
from dapr_keepalive.kit.actors.client import is_actor_inactive
from dapr_keepalive.kit.concurrency.clock import get_time

REPORT_DELAY_SECONDS = 5.0


class FailureCause(Enum):
    OUTAGE = auto()
    UNDETERMINED = auto()
    """The dependency works now, but may have recovered since the failure."""
    MESSAGE = auto()


class OutageDetector:
    """A failed request is the message's fault only if a control request succeeds both before and after it."""

    def __init__(self) -> None:
        self._controlled_key: Hashable = None
        """The message whose last attempt was followed by a control request that succeeded."""
        self._outage: tuple[float, str] | None = None

    @property
    def problem(self) -> str:
        if self._outage and get_time() - self._outage[0] > REPORT_DELAY_SECONDS:
            return f"its messages wait during an outage: {self._outage[1]}"
        return ""

    def record_success(self) -> None:
        self._outage = None

    async def find_cause(self, key: Hashable, error: BaseException) -> FailureCause:
        if isinstance(error, OutageError):
            self._record_outage(error)
            return FailureCause.OUTAGE
        if not (sidecar_error := _find_sidecar_error(error)) or _is_client_error(sidecar_error):
            self._outage = None
            return FailureCause.MESSAGE
        previous_key, self._controlled_key = self._controlled_key, None
        if not await self.check_dependency(sidecar_error.send_control_request):
            return FailureCause.OUTAGE
        self._controlled_key = key
        return FailureCause.MESSAGE if previous_key == key else FailureCause.UNDETERMINED

    async def check_dependency(self, send_control_request: Callable[[], Awaitable[object]] | None) -> bool:
        """Return whether the control request succeeds."""
        if not send_control_request:
            return False
        try:
            await send_control_request()
        except SidecarError as error:
            self._record_outage(error)
            return False
        self._outage = None
        return True

    def _record_outage(self, error: Exception) -> None:
        self._outage = self._outage[0] if self._outage else get_time(), str(error)


def _find_sidecar_error(error: BaseException | None) -> SidecarError | None:
    seen_ids = set()
    while error and id(error) not in seen_ids:
        if isinstance(error, SidecarError):
            return error
        seen_ids.add(id(error))
        error = error.__cause__ or error.__context__
    return None


def _is_client_error(error: SidecarError) -> bool:
    is_client_status = isinstance(error, SidecarStatusError) and error.status < HTTPStatus.INTERNAL_SERVER_ERROR
    return is_client_status and not is_actor_inactive(error)
