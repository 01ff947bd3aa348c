"""Sends one ordinary Touch to each host in each period, and checks the results for evidence of lost workers."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator
from itertools import count

from dapr_keepalive.core.model import SLOW_SECONDS, Cause, Hint, Probe, Reason, TouchResult
from dapr_keepalive.keeper import Keeper

MAX_OPEN_PER_HOST = 12
"""This exceeds the probes within a Touch's default timeout, so it applies only when a limit delays probes."""

_HostKey = tuple[str, str | None]
_PendingProbes = dict[asyncio.Task[TouchResult | None], tuple[Probe, int, float | None]]


class ProbeSignal:
    """Tracks each host's last fast reply, and keeps a slow probe until those of the adjacent rounds have ended."""

    name = "probe"

    def __init__(self, keeper: Keeper, period: float) -> None:
        self._keeper = keeper
        self._period = period
        self._slow_probes: dict[tuple[_HostKey, int], Probe] = {}
        """The key is the host and the round number."""
        self._healthy_at: dict[_HostKey, float] = {}

    async def iter_hints(self) -> AsyncGenerator[Hint | None]:
        """Start probes every period without waiting for earlier ones, which Dapr may hold during an outage."""
        clock = asyncio.get_running_loop().time
        pending: _PendingProbes = {}
        try:
            for round_number in count():
                yield None
                self._start_probes(round_number, pending)
                next_round_at = clock() + self._period
                while pending and (remaining_seconds := next_round_at - clock()) > 0:
                    done, _ = await asyncio.wait(
                        pending, timeout=remaining_seconds, return_when=asyncio.FIRST_COMPLETED
                    )
                    if not done:
                        break
                    for task in done:
                        probe_context = pending.pop(task)
                        if (result := task.result()) and (hint := self._derive_hint(*probe_context, result)):
                            yield hint
                await asyncio.sleep(max(0, next_round_at - clock()))
        finally:
            for task in pending:
                task.cancel()

    def _start_probes(self, round_number: int, pending: _PendingProbes) -> None:
        oldest_round = min((pending_round for _, pending_round, _ in pending.values()), default=round_number)
        self._slow_probes = {key: probe for key, probe in self._slow_probes.items() if key[1] >= oldest_round - 1}
        pending_counts = Counter(_get_host_key(probe) for probe, _, _ in pending.values())
        probes = self._keeper.select_probes()
        self._healthy_at = {
            host: self._healthy_at[host] for host in map(_get_host_key, probes) if host in self._healthy_at
        }
        for probe in probes:
            if pending_counts[_get_host_key(probe)] < MAX_OPEN_PER_HOST:
                task = asyncio.create_task(self._keeper.probe_worker(probe.worker))
                pending[task] = probe, round_number, self._healthy_at.get(_get_host_key(probe))

    def _derive_hint(
        self, probe: Probe, round_number: int, healthy_at: float | None, result: TouchResult
    ) -> Hint | None:
        outcome, is_slow = result.outcome, result.seconds >= SLOW_SECONDS
        if not self._is_evidence_of_loss(probe, round_number, result):
            if not is_slow:
                self._healthy_at[_get_host_key(probe)] = result.started
            return None
        # The keeper reads the outcome itself. Only the two slow probes of a host without a name are new evidence.
        is_unresponsive = (
            is_slow and not outcome.host and outcome.reason in (None, Reason.TIMEOUT) and not outcome.healed
        )
        return Hint(
            self.name,
            probe.worker.actor_type,
            probe.host,
            seen_at=result.started,
            cause=Cause.HOST_UNRESPONSIVE if is_unresponsive else None,
            healthy_at=healthy_at if is_unresponsive or outcome.reason is Reason.NO_HOST else None,
        )

    def _is_evidence_of_loss(self, probe: Probe, round_number: int, result: TouchResult) -> bool:
        outcome = result.outcome
        if outcome.reason is Reason.RESILIENCY:  # The policy fails calls at random, and a sweep would only add more.
            return False
        if outcome.reason not in (None, Reason.TIMEOUT) or outcome.healed:
            return True
        if outcome.host:
            return probe.host not in (None, outcome.host)
        if result.seconds < SLOW_SECONDS:
            return False
        # One slow probe suggests a busy actor. Two consecutive ones suggest an outage that Dapr's retries have hidden.
        # Only one of their workers needs to have been fast, because after slow activations only one may be.
        host = _get_host_key(probe)
        self._slow_probes[host, round_number] = probe
        adjacent_probes = (self._slow_probes.get((host, round_number + offset)) for offset in (-1, 1))
        return any(probe.was_fast or other.was_fast for other in adjacent_probes if other)


def _get_host_key(probe: Probe) -> _HostKey:
    return probe.worker.actor_type, probe.host
