"""Parses the configuration that an actor host gives its sidecar at `/dapr/config`."""

import msgspec

from dapr_keepalive.sidecar.durations import parse_duration

_DEFAULT_IDLE_TIMEOUT_SECONDS = 3600.0


class HostConfig(msgspec.Struct, rename="camel"):
    entities: list[str] | None = None
    actor_idle_timeout: str | None = None
    entities_config: list[HostConfig] | None = None

    def get_idle_timeout(self, actor_type: str) -> float:
        """Return the idle timeout in seconds. As in Dapr, a type's entry overrides the host's even if it omits it."""
        config = next((entry for entry in self.entities_config or () if actor_type in (entry.entities or ())), self)
        seconds = parse_duration(config.actor_idle_timeout or "")
        return _DEFAULT_IDLE_TIMEOUT_SECONDS if seconds is None else seconds


def parse_host_config(body: bytes) -> HostConfig:
    """Raise `ValueError` if `body` is not a host's configuration."""
    return msgspec.json.decode(body, type=HostConfig)
