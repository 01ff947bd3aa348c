"""Checks each dependency, from the settings to a Touch of every worker."""

from collections.abc import Callable
from pathlib import Path

from dapr_keepalive.app.oneshot import wait_for_sidecar
from dapr_keepalive.app.service import Service
from dapr_keepalive.doctor.components import check_resources
from dapr_keepalive.doctor.dependencies import DependencyChecker
from dapr_keepalive.doctor.findings import Finding, Level
from dapr_keepalive.settings.model import Settings
from dapr_keepalive.sidecar.client import Sidecar
from dapr_keepalive.sidecar.versions import DEFAULT_VERSION, parse_version


async def run_checks(
    settings: Settings,
    warnings: list[str],
    app_id: str | None,
    resources_directory: Path | None,
    on_finding: Callable[[Finding], None],
) -> bool:
    """Pass each finding to `on_finding`, and return whether none is at the level `BROKEN`."""
    notices = settings.keepalive_notices.pubsub if settings.keepalive_notices else None
    levels = set[Level]()
    async with Sidecar(settings.endpoint) as sidecar:
        service = Service(settings, sidecar)
        await wait_for_sidecar(service)
        version = parse_version(service.contact.dapr_version) or DEFAULT_VERSION
        if resources_directory:
            for finding in check_resources(resources_directory, version, notices=notices, app_id=app_id):
                on_finding(finding)
                levels.add(finding.level)
        async for finding in DependencyChecker(service).iter_findings(warnings, app_id):
            on_finding(finding)
            levels.add(finding.level)
    return Level.BROKEN not in levels
