"""Selects one worker to probe on each host, so that the cost does not depend on the number of workers."""

from itertools import chain, islice

from dapr_keepalive.core.model import Probe, State, WorkerId
from dapr_keepalive.core.schedule.actor_type import ActorType
from dapr_keepalive.core.schedule.scheduler import Scheduler

_HEALTHY_STATES = (State.REACHED, State.LISTENING)
_MAX_CANDIDATES = 2000


class ProbeRotation:
    """Keeps a row cursor for each host, so that its workers are probed in rotation."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._cursors: dict[tuple[str, str | None], int] = {}

    def select_probes(self) -> list[Probe]:
        probes, cursors = [], {}
        for actor_type in self._scheduler.types.values():
            table, slot_count = actor_type.table, self._scheduler.touches.count_slots(actor_type.name)
            unnamed = [None] if len(table) > sum(table.host_sizes.values()) else []
            for host in () if actor_type.health.parked_outcome else (*unnamed, *table.host_sizes):
                key = actor_type.name, host
                cursors[key] = self._cursors.get(key, 0)
                if slot_count and actor_type.hosts.is_stalled(host):
                    continue  # Each probe of a frozen host leaves another Touch hanging.
                row, cursors[key] = _select_row(actor_type, host, cursors[key])
                if row is not None:
                    probes.append(Probe(WorkerId(actor_type.name, table.get_id(row)), host, table.was_fast(row)))
        self._cursors = cursors
        return probes


def _select_row(actor_type: ActorType, host: str | None, cursor: int) -> tuple[int | None, int]:
    """Return the row of the next healthy, fast worker on `host`, and the new cursor.

    A slow worker is selected if there is no other, so that workers that were slow to activate are still probed.
    """
    table, queue, slow_row = actor_type.table, actor_type.queue, None
    for row in islice(chain(table.iter_host_rows(host, cursor), table.iter_host_rows(host)), _MAX_CANDIDATES):
        cursor = row + 1
        if (
            table.get_state(row) in _HEALTHY_STATES
            and table.get_id(row) not in queue.processing
            and not queue.is_dirty(row)
        ):
            if table.was_fast(row):
                return row, cursor
            slow_row = row if slow_row is None else slow_row
    return slow_row, cursor if slow_row is None else slow_row + 1
