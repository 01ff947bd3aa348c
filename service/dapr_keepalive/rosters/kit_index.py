"""Reads a roster from the kit's index. It uses actor calls, so it needs no access to any store."""

from collections.abc import AsyncGenerator

from dapr_keepalive.core.errors import RosterError, SettingError
from dapr_keepalive.core.model import RosterOrigin
from dapr_keepalive.core.names import find_name_problem
from dapr_keepalive.core.roster.records import Batch, ReadFailure
from dapr_keepalive.sidecar.client import Sidecar
from dapr_keepalive.sidecar.index import LIST, IndexPage
from dapr_keepalive.sidecar.index_reader import iter_index_pages
from dapr_keepalive.sidecar.kit_calls import ActorCallError


class KitRoster:
    advice_when_empty = "A worker is listed from its Start."
    origin = RosterOrigin.KIT_INDEX

    def __init__(self, sidecar: Sidecar, types: str) -> None:
        self.actor_types = list(dict.fromkeys(name.strip() for name in types.rstrip("/").split(",")))
        if any(map(find_name_problem, self.actor_types)):
            raise SettingError("KEEPALIVE_ROSTER: the kit's index looks like kit://TYPE or kit://TYPE,TYPE")
        self.name = f"kit://{','.join(self.actor_types)}"
        self._sidecar = sidecar

    async def read_batches(self) -> AsyncGenerator[Batch]:
        """Read each actor type in turn. A type whose hosts are down does not prevent reading the others."""
        problems = []
        for actor_type in self.actor_types:
            try:
                async for page in iter_index_pages(self._sidecar, actor_type, LIST, IndexPage):
                    ids = page.ids
                    yield Batch([True] * len(ids), ids, ids, [actor_type] * len(ids), is_plain_list=True)
            except ActorCallError as error:
                problems.append(f"no host with the kit lists the workers of {actor_type}: {error.detail}")
                yield Batch([ReadFailure(problems[-1])], [actor_type])
        if len(problems) == len(self.actor_types):
            raise RosterError(f"{self.name} could not be read: {'; '.join(problems)}")
