"""Sends a Touch, and converts Dapr's reply into an outcome."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from yarl import URL

from dapr_keepalive.core.model import (
    BEHIND_SECONDS,
    MAX_ATTENTION_IDS,
    Backlog,
    Outcome,
    Reason,
    State,
    WorkerId,
    create_failure,
)
from dapr_keepalive.core.names import find_name_problem
from dapr_keepalive.core.roster.records import normalize_name, parse_record, unwrap_json_string
from dapr_keepalive.core.text import truncate_text
from dapr_keepalive.sidecar.client import (
    ERROR_HEADER,
    NETWORK_ERRORS,
    Reply,
    Sidecar,
    escape_segment,
    read_limited_body,
)
from dapr_keepalive.sidecar.failures import classify_error

MAX_TOUCH_REPLY_BYTES = 64 * 1024

_is_plain_name = re.compile(r"[A-Za-z0-9_-]+").fullmatch
"""Most names match, and so need neither validation nor escaping."""

_REACHED = Outcome(State.REACHED)


class SidecarToucher:
    def __init__(self, sidecar: Sidecar, method: str, method_overrides: Iterable[tuple[str, str]] = ()) -> None:
        """`method_overrides` pairs each actor type that does not use `method` with its own method."""
        self.is_routing = False
        """Whether the sidecar routes actor calls, according to the latest Touch that gave evidence of it."""
        self._sidecar = sidecar
        self._base_url = URL(sidecar.base_url, encoded=True)
        self._path_prefix = f"{self._base_url.raw_path}actors/"
        self._default_method = escape_segment(method)
        self._methods_by_type = {actor_type: escape_segment(name) for actor_type, name in method_overrides}
        # Most workers return one of a few identical replies.
        self._parse_reply_cached = lru_cache(maxsize=1024)(self._parse_reply)

    async def touch_worker(self, worker: WorkerId) -> Outcome:
        actor_type, actor_id = worker.actor_type, worker.id
        if not (_is_plain_name(actor_type) and _is_plain_name(actor_id)):
            if problem := find_name_problem(actor_type) or find_name_problem(actor_id):
                return create_failure(Reason.BAD_ID, problem)
            actor_type, actor_id = escape_segment(actor_type), escape_segment(actor_id)
        sidecar = self._sidecar
        method = self._methods_by_type.get(worker.actor_type, self._default_method)
        url = self._base_url.with_path(f"{self._path_prefix}{actor_type}/{actor_id}/method/{method}", encoded=True)
        try:
            response = await sidecar.session.post(url, allow_redirects=False)
            try:
                body = await read_limited_body(response, MAX_TOUCH_REPLY_BYTES)
            finally:
                response.release()
        except NETWORK_ERRORS as error:
            self.is_routing = False
            return create_failure(Reason.SIDECAR, sidecar.describe_network_error(error))
        if response.status != 200:
            outcome = classify_error(sidecar.parse_error(Reply(response.status, body)))
            self.is_routing &= outcome.reason is not Reason.SIDECAR
            return outcome
        if ERROR_HEADER in response.headers:
            return create_failure(Reason.ACTOR_ERROR, f"the actor raised: {sidecar.parse_error(Reply(200, body))}")
        self.is_routing = True
        return self._parse_reply_cached(body) if len(body) <= 512 else self._parse_reply(body)

    def _parse_reply(self, body: bytes) -> Outcome:
        """Parse a body that the user's actor wrote. Unknown fields and values of the wrong type are ignored."""
        if not isinstance(data := unwrap_json_string(parse_record(body)), dict):
            return _REACHED
        fields = {normalize_name(name): value for name, value in data.items()}
        host, listening = fields.get("host"), fields.get("listening")
        host = truncate_text(self._sidecar.redactor.redact_text(host), 200) if host and isinstance(host, str) else None
        running, recorded = fields.get("running"), fields.get("recorded")
        resembles_kit = "attention" in fields and "waitingseconds" in fields and "running" in fields
        if running is False:
            is_recorded = recorded if type(recorded) is bool else None
            return Outcome(State.STOPPED, host=host, is_recorded=is_recorded, resembles_kit=resembles_kit)
        backlog, attention_ids = _parse_backlog(fields), _parse_attention_ids(fields.get("attention"))
        if listening is False:
            detail = "the actor says its subscriptions are not up"
            if (problem := fields.get("problem")) and isinstance(problem, str):
                detail = truncate_text(self._sidecar.redactor.redact_text(f"{detail}: {problem}"))
            return Outcome(
                State.FAILING,
                Reason.NOT_LISTENING,
                detail,
                host,
                backlog=backlog,
                attention_ids=attention_ids,
                resembles_kit=resembles_kit,
            )
        state = State.LISTENING if listening is True else State.REACHED
        if backlog and backlog.waiting_seconds > BEHIND_SECONDS:
            state = State.BEHIND
        return Outcome(
            state,
            host=host,
            healed=fields.get("healed") is True,
            healed_seconds=_parse_number(fields.get("healedseconds")),
            backlog=backlog,
            attention_ids=attention_ids,
            is_running=running is True,
            resembles_kit=resembles_kit,
        )


def _parse_backlog(fields: dict[str, Any]) -> Backlog | None:
    waiting, seconds, failed = (_parse_number(fields.get(name)) for name in ("waiting", "waitingseconds", "failed"))
    return Backlog(int(waiting), seconds, int(failed)) if seconds > BEHIND_SECONDS or failed >= 1 else None


def _parse_number(value: Any) -> float:
    """Return `value` as a positive number, or 0. `parse_record` returns a float as a string."""
    try:
        number = float(value) if type(value) in (int, str) else 0
    except ValueError, OverflowError:
        return 0
    return number if 0 < number < 1e12 else 0


def _parse_attention_ids(ids: Any) -> tuple[str, ...]:
    return tuple(name for name in ids[:MAX_ATTENTION_IDS] if type(name) is str) if type(ids) is list else ()
