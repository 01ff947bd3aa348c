"""Defines the commands. Results go to standard output, and logs to standard error."""

import gc
import io
import logging
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import msgspec
import structlog
import typer

from dapr_keepalive import __version__, eventloop
from dapr_keepalive.app.logs import configure_logs
from dapr_keepalive.app.oneshot import list_workers, run_single_sweep
from dapr_keepalive.cli import fleet_commands, output
from dapr_keepalive.cli.arguments import JsonOption, UrlOption, validate_addressable_name, validate_name
from dapr_keepalive.cli.context import load_command_settings, load_settings_and_log_warnings
from dapr_keepalive.cli.progress import show_progress_bar
from dapr_keepalive.cli.remote import TIMEOUT_SECONDS, ServiceClient
from dapr_keepalive.core.advice import CANCELLATION_WARNING
from dapr_keepalive.core.errors import KeepaliveError, SettingError
from dapr_keepalive.core.model import Report
from dapr_keepalive.core.text import Redactor, encode_json, escape_unprintable
from dapr_keepalive.settings import reference
from dapr_keepalive.settings.model import Settings
from dapr_keepalive.sidecar.client import escape_segment
lazy from dapr_keepalive.app import server
lazy from dapr_keepalive.demo.scenario import run_demo
lazy from dapr_keepalive.doctor import run_checks
lazy from dapr_keepalive.router.server import run_router

app = typer.Typer(
    help="Keeps Dapr actors that hold subscriptions listening. Settings come from the environment.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(fleet_commands.app)

GC_THRESHOLD = 10_000
"""This exceeds the objects in a batch of records. By default they get promoted, and full collections stall a load."""


def main() -> None:
    gc.set_threshold(GC_THRESHOLD)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # An id need not fit the locale's encoding.
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="dapr-keepalive", standalone_mode=False))
    except typer.TyperException as error:  # Typer's own handler prints the usage text as well.
        print(escape_unprintable(error.format_message()), file=sys.stderr)
        sys.exit(error.exit_code)
    except KeepaliveError as error:
        print(escape_unprintable(str(error)), file=sys.stderr)
        sys.exit(2 if isinstance(error, SettingError) else 1)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"dapr-keepalive {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


@app.command("serve", epilog="Settings, with their defaults:\n\n\b\n" + "\n".join(reference.format_help()))
def run_service() -> None:
    """Run the service: sweep at start-up, on a timer, on signals and on demand."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # This applies until the event loop handles it.

    async def serve_and_exit(settings: Settings) -> None:
        # A normal exit would wait for a thread that is blocked in a name lookup, and spend time freeing every id.
        os._exit(await server.run_server(settings))

    eventloop.run(serve_and_exit(load_settings_and_log_warnings(logging.INFO)))


@app.command("sweep")
def sweep_workers(as_json: JsonOption = False) -> None:
    """Touch every running worker once. Exit 1 unless the roster was read completely and every Touch succeeded."""
    settings = load_settings_and_log_warnings(logging.WARNING)
    with show_progress_bar("Sweeping") as on_progress:
        report, cancelled_count = eventloop.run(run_single_sweep(settings, on_progress))
    print(encode_json(report) if as_json else output.format_report(report), flush=True)
    if cancelled_count:
        structlog.get_logger().warning(CANCELLATION_WARNING, touches=cancelled_count)
    raise typer.Exit(0 if report.is_clean else 1)


@app.command("workers")
def print_workers(
    as_json: JsonOption = False,
    include_skipped: Annotated[
        bool, typer.Option("--all", help="Also list each skipped record with its reason.")
    ] = False,
) -> None:
    """List the workers that would be Touched, and count the skipped records by reason. It calls no actor."""
    listing = eventloop.run(
        list_workers(load_settings_and_log_warnings(logging.WARNING), include_skipped=include_skipped)
    )
    if not listing.summary.failed:
        sys.stdout.writelines(output.encode_listing(listing) if as_json else output.format_listing(listing))
        sys.stdout.flush()  # Typer ends quietly on a closed pipe, which the flush at exit would not.
    for problem in filter(None, (listing.summary.error or listing.warning, *listing.summary.doubts)):
        print(escape_unprintable(problem), file=sys.stderr)
    raise typer.Exit(1 if listing.summary.error else 0)


@app.command("status")
def print_status(as_json: JsonOption = False, url: UrlOption = None) -> None:
    """Print a running service's verdict, types and latest incidents. Exit 1 unless the verdict is good."""
    client = ServiceClient(load_command_settings()[0], url)
    reply = eventloop.run(client.send_request("GET", "/admin/status", "started", timeout=TIMEOUT_SECONDS))
    print(encode_json(reply) if as_json else output.format_status(reply), flush=True)
    raise typer.Exit(0 if reply["verdict"]["level"] == "good" else 1)


@app.command("poke")
def poke_service(
    actor_type: Annotated[str | None, typer.Argument(metavar="TYPE", callback=validate_addressable_name)] = None,
    actor_id: Annotated[str | None, typer.Argument(metavar="ID", callback=validate_name)] = None,
    as_json: JsonOption = False,
    url: UrlOption = None,
) -> None:
    """Have a running service sweep now, or Touch one worker. Exit 1 as `sweep` does."""
    if (actor_type is None) != (actor_id is None):
        raise SettingError("poke takes both TYPE and ID, or neither")
    path = "/".join(["/admin/poke", *(escape_segment(part) for part in (actor_type, actor_id) if part is not None)])
    reply = eventloop.run(ServiceClient(load_command_settings()[0], url).send_request("POST", path, "touched"))
    report = msgspec.convert(reply, Report)
    state = escape_unprintable(f" It is {reply['state']}.") if "state" in reply and not report.failed else ""
    print(encode_json(reply) if as_json else output.format_report(report) + state, flush=True)
    raise typer.Exit(0 if report.is_clean else 1)


@app.command("router")
def start_router() -> None:
    """Host routers, so that actors in any language can subscribe to topics. It listens on APP_PORT."""
    settings = load_settings_and_log_warnings(logging.INFO)
    if not settings.app_port:
        raise SettingError("APP_PORT: set it to the sidecar's --app-port")
    run_router(settings.app_port, settings.app_api_token.get_secret_value() if settings.app_api_token else None)


@app.command("doctor")
def run_doctor(
    app_id: Annotated[
        str | None, typer.Option(help="A host's app id, to check its idle timeout.", callback=validate_addressable_name)
    ] = None,
    resources_path: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="The hosts' resources, to check their settings.")
    ] = None,
) -> None:
    """Check each dependency, from the settings to a Touch of every worker, and say how to fix a broken one."""
    is_healthy = eventloop.run(run_checks(*load_command_settings(), app_id, resources_path, output.print_finding))
    raise typer.Exit(0 if is_healthy else 1)


@app.command("demo")
def start_demo(
    use_stand_in: Annotated[
        bool, typer.Option("--stand-in", help="Use the stand-in even if Dapr is installed.")
    ] = False,
    keep_running: Annotated[bool, typer.Option("--stay", help="Leave it running, with its status page.")] = False,
) -> None:
    """Start workers, watch them go deaf and heal, and then keep messages flowing through a deploy."""
    configure_logs(Redactor(), logging.ERROR)
    run_demo(use_stand_in, keep_running)
