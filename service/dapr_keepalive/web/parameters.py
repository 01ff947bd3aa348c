"""Parses and validates the query parameters of the routes."""

from typing import Annotated, Self

from fastapi import Depends, Query
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from dapr_keepalive.core.model import Reason, State, WorkerId
from dapr_keepalive.core.names import MAX_NAME_LENGTH
from dapr_keepalive.core.status.values import WorkerQuery
from dapr_keepalive.fleet.values import MAX_LISTED_WORKERS

MAX_KEYS = 1000
MAX_OFFSET = 10**9

Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]
Offset = Annotated[int, Field(ge=0, le=MAX_OFFSET)]
_BlankAsNone = BeforeValidator(lambda value: value or None)


async def _parse_worker_query(
    state: Annotated[State | None, _BlankAsNone] = None,
    reason: Annotated[Reason | None, _BlankAsNone] = None,
    actor_type: Annotated[str, Query(alias="type", max_length=MAX_NAME_LENGTH)] = "",
    search: Annotated[str, Query(alias="id", max_length=MAX_NAME_LENGTH)] = "",
    host: Annotated[str, Query(max_length=MAX_NAME_LENGTH)] = "",
    failed_messages: bool = False,
    paused: bool = False,
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=1000)] = WorkerQuery.limit,
) -> WorkerQuery:
    return WorkerQuery(state, actor_type or None, search, offset, limit, reason, host or None, failed_messages, paused)


WorkerQueryParameters = Annotated[WorkerQuery, Depends(_parse_worker_query)]


class MessageSelection(BaseModel):
    """A parameter that is unknown or empty is an error, because ignoring it would widen the selection."""

    model_config = ConfigDict(extra="forbid")

    type: Name | None = Field(None, description="An actor type. Without it, every type is selected.")
    id: Name | None = Field(None, description="One worker of that type.")
    key: list[Name] = Field([], max_length=MAX_KEYS, description="Messages of that worker. It can be repeated.")

    @model_validator(mode="after")
    def _require_enclosing_names(self) -> Self:
        if self.id and not self.type:
            raise ValueError("id needs type")
        if self.key and not self.id:
            raise ValueError("key needs type and id")
        return self

    @property
    def worker(self) -> WorkerId | None:
        return WorkerId(self.type, self.id) if self.type and self.id else None


class ListingSelection(MessageSelection):
    offset: Offset = Field(0, description="It counts workers, or with `id` that worker's messages.")
    limit: int = Field(MAX_LISTED_WORKERS, ge=1, le=MAX_LISTED_WORKERS, description="The most workers to call.")


class ChangeSelection(MessageSelection):
    all: bool = Field(False, description="It selects every type. A discard needs either this or `type`.")
    progress: bool = Field(False, description="It streams JSON lines of progress, and then the report.")

    @model_validator(mode="after")
    def _reject_all_with_type(self) -> Self:
        if self.all and self.type:
            raise ValueError("give all or type, but not both")
        return self
