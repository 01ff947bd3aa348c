"""Compares the interval with the idle timeout in a host's `/dapr/config`."""

from dapr_keepalive.core.errors import SidecarError
from dapr_keepalive.doctor.findings import Finding, create_broken, create_note, create_ok
from dapr_keepalive.sidecar.client import Sidecar, escape_segment
from dapr_keepalive.sidecar.hostconfig import parse_host_config
from dapr_keepalive.sidecar.index import get_index_type

_CATEGORY = "idle timeout"


async def check_idle_timeout(sidecar: Sidecar, app_id: str | None, types: list[str], interval: float) -> Finding:
    if not app_id:
        return create_note(_CATEGORY, "not checked", "Pass --app-id with a host's app id.")
    try:
        body = await sidecar.call_api("GET", f"invoke/{escape_segment(app_id)}/method/dapr/config", timeout=10)
        config = parse_host_config(body)
    except (SidecarError, ValueError, RecursionError) as error:
        return create_broken(_CATEGORY, f"cannot read /dapr/config of {app_id!r}: {error}", "Check --app-id.")
    hosted_roster_types = [actor_type for actor_type in types if actor_type in (config.entities or ())]
    if not hosted_roster_types:
        return create_broken(
            _CATEGORY, f"{app_id!r} hosts {config.entities or []}, and none is in the roster", "Check --app-id."
        )
    idle_timeout, actor_type = min(
        (config.get_idle_timeout(actor_type), actor_type) for actor_type in hosted_roster_types
    )
    text = f"{actor_type} is deactivated after {idle_timeout:g} s, and is Touched every {interval:g} s"
    if idle_timeout <= interval:
        advice = "Make actorIdleTimeout at least twice RUNTIME_WORKER_POKE_INTERVAL_SECONDS."
        return create_broken(_CATEGORY, text, advice)
    hosted_types = config.entities or []
    if unwatched := [name for name in hosted_types if get_index_type(name) in hosted_types and name not in types]:
        advice = "If they have running workers, nothing keeps those alive: add the types to KEEPALIVE_ROSTER."
        return create_note(_CATEGORY, f"{text}. The roster has no worker of the host's kit types {unwatched}", advice)
    return create_ok(_CATEGORY, text)
