"""Defines the commands that inspect and change workers."""

import sys
from collections.abc import Mapping
from typing import Annotated

import msgspec
import typer

from dapr_keepalive import eventloop
from dapr_keepalive.cli import fleet_output
from dapr_keepalive.cli.arguments import JsonOption, UrlOption, validate_addressable_name, validate_name, validate_names
from dapr_keepalive.cli.context import load_command_settings
from dapr_keepalive.cli.failed import WorkerMessagesCommand, list_fleet_messages
from dapr_keepalive.cli.output import format_failure, join_lines
from dapr_keepalive.cli.progress import announce_wait, create_progress_printer, show_progress_bar
from dapr_keepalive.cli.remote import JsonObject, ServiceClient
from dapr_keepalive.core.errors import SettingError
from dapr_keepalive.core.model import Failure, WorkerId
from dapr_keepalive.core.text import encode_json, escape_unprintable, format_count
from dapr_keepalive.fleet.values import Action, BulkProgress, BulkReport, WorkerChange, WorkerDetail
from dapr_keepalive.sidecar.client import escape_segment

app = typer.Typer()

INTERRUPTED_EXIT_STATUS = 130

TypeArgument = Annotated[str, typer.Argument(metavar="TYPE", callback=validate_addressable_name)]
IdArgument = Annotated[str, typer.Argument(metavar="ID", callback=validate_addressable_name)]
OptionalIdArgument = Annotated[str | None, typer.Argument(metavar="ID", callback=validate_addressable_name)]
AllWorkersOption = Annotated[bool, typer.Option("--all", help="Apply it to every worker of TYPE.")]
YesOption = Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation on a terminal.")]


@app.command("inspect")
def inspect_worker(
    actor_type: TypeArgument,
    actor_id: Annotated[str, typer.Argument(metavar="ID", callback=validate_name)],
    include_config: Annotated[bool, typer.Option("--config", help="Show its configuration too.")] = False,
    as_json: JsonOption = False,
    url: UrlOption = None,
) -> None:
    """Show one worker's state, host, topics, backlog and last error. Exit 1 if it does not answer."""
    worker, parameters = WorkerId(actor_type, actor_id), {"config": include_config and "true"}
    reply = _send_worker_request(url, "GET", worker, "", parameters=parameters)
    detail = msgspec.convert(reply, WorkerDetail)
    _print_result(encode_json(reply) if as_json else fleet_output.format_worker(detail, include_config=include_config))
    raise typer.Exit(1 if detail.call_error else 0)


@app.command("failed")
def manage_failed_messages(
    actor_type: Annotated[str | None, typer.Argument(metavar="TYPE", callback=validate_addressable_name)] = None,
    actor_id: OptionalIdArgument = None,
    keys: Annotated[
        list[str] | None, typer.Option("--key", help="Only this message. It can be repeated.", callback=validate_names)
    ] = None,
    retry: Annotated[bool, typer.Option("--retry", help="Put them back in their workers' queues.")] = False,
    discard: Annotated[bool, typer.Option("--discard", help="Delete them permanently.")] = False,
    all_types: Annotated[bool, typer.Option("--all", help="Select every type, which --discard requires.")] = False,
    is_confirmed: YesOption = False,
    as_json: JsonOption = False,
    url: UrlOption = None,
) -> None:
    """List, retry or discard the failed messages of every type, one type or one worker.

    With an ID it calls the worker through the sidecar, and needs no service.
    """
    if retry and discard:
        raise SettingError("give --retry or --discard, but not both")
    if keys and not actor_id:
        raise SettingError("--key needs TYPE and ID")
    if all_types and actor_type:
        raise SettingError("give --all or TYPE, but not both")
    if discard and not (actor_type or all_types):
        raise SettingError("--discard needs a selection: give TYPE, or --all for every type")
    action = Action.RETRY if retry else Action.DISCARD if discard else None
    if actor_type and actor_id:
        command = WorkerMessagesCommand(load_command_settings()[0], url, WorkerId(actor_type, actor_id), keys or ())
        _manage_worker_messages(command, action, as_json)
    elif action:
        if discard and not is_confirmed:
            _confirm_on_terminal(f"Discard all failed messages of {actor_type or 'every type'}?")
        _run_bulk_job(
            url, action, f"/admin/failed/{action}", {"type": actor_type, "all": all_types and "true"}, as_json
        )
    else:
        listing = eventloop.run(list_fleet_messages(_create_client(url), actor_type))
        _print_result(encode_json(listing) if as_json else fleet_output.format_failed_listing(listing))
        raise typer.Exit(1 if listing.failures else 0)


@app.command("start")
def start_worker(
    actor_type: TypeArgument,
    actor_id: OptionalIdArgument = None,
    config_file: Annotated[
        typer.FileBinaryRead | None, typer.Option("--config", help="A file with its new configuration in JSON, or -.")
    ] = None,
    can_create: Annotated[bool, typer.Option("--create", help="Create the worker if it does not exist.")] = False,
    all_workers: AllWorkersOption = False,
    as_json: JsonOption = False,
    url: UrlOption = None,
) -> None:
    """Start a kit worker. Exit 1 unless it is listening."""
    if (config_file or can_create) and all_workers:
        raise SettingError("--config and --create need an ID, not --all")
    config = config_file.read() if config_file else None
    if config is not None and not config.strip():
        raise SettingError("--config: the file is empty")
    _change_workers(url, Action.START, actor_type, actor_id, all_workers, as_json, config=config, can_create=can_create)


@app.command("stop")
def stop_worker(
    actor_type: TypeArgument,
    actor_id: OptionalIdArgument = None,
    all_workers: AllWorkersOption = False,
    as_json: JsonOption = False,
    url: UrlOption = None,
) -> None:
    """Stop a kit worker. It keeps its configuration and its messages."""
    _change_workers(url, Action.STOP, actor_type, actor_id, all_workers, as_json)


@app.command("delete")
def delete_worker(
    actor_type: TypeArgument,
    actor_id: IdArgument,
    is_confirmed: YesOption = False,
    as_json: JsonOption = False,
    url: UrlOption = None,
) -> None:
    """Delete a kit worker, with its configuration and its waiting and failed messages."""
    if not is_confirmed:
        _confirm_on_terminal(f"Delete {actor_type}/{actor_id}, with its configuration and its messages?")
    _print_change(_send_worker_request(url, "DELETE", WorkerId(actor_type, actor_id), ""), as_json)


@app.command("pause")
def pause_type(actor_type: TypeArgument, as_json: JsonOption = False, url: UrlOption = None) -> None:
    """Stop every running worker of a kit type, and mark it for `resume`."""
    _change_type(url, Action.PAUSE, actor_type, as_json)


@app.command("resume")
def resume_type(actor_type: TypeArgument, as_json: JsonOption = False, url: UrlOption = None) -> None:
    """Start exactly the workers that `pause` stopped."""
    _change_type(url, Action.RESUME, actor_type, as_json)


def _create_client(url: str | None) -> ServiceClient:
    return ServiceClient(load_command_settings()[0], url)


def _print_result(text: str) -> None:
    print(text, flush=True)  # Typer ends quietly on a closed pipe, which the flush at exit would not.


def _confirm_on_terminal(question: str) -> None:
    if not sys.stdin.isatty():
        return
    print(escape_unprintable(f"{question} This cannot be undone. [y/N] "), end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        print("Nothing was changed.", file=sys.stderr)
        raise typer.Exit(1)


def _send_worker_request(
    url: str | None,
    method: str,
    worker: WorkerId,
    path_suffix: str,
    *,
    parameters: Mapping[str, object] | None = None,
    body: bytes | None = None,
) -> JsonObject:
    client = _create_client(url)
    path = f"/admin/workers/{escape_segment(worker.actor_type)}/{escape_segment(worker.id)}{path_suffix}"

    async def send_request() -> JsonObject:
        with announce_wait(worker):
            return await client.send_request(method, path, "actor_type", parameters=parameters, body=body)

    return eventloop.run(send_request())


def _change_workers(
    url: str | None,
    action: Action,
    actor_type: str,
    actor_id: str | None,
    all_workers: bool,
    as_json: bool,
    *,
    config: bytes | None = None,
    can_create: bool = False,
) -> None:
    if bool(actor_id) == all_workers:
        raise SettingError(f"{action} takes either an ID or --all")
    if actor_id:
        worker, parameters = WorkerId(actor_type, actor_id), {"create": can_create and "true"}
        reply = _send_worker_request(url, "POST", worker, f"/{action}", parameters=parameters, body=config)
        _print_change(reply, as_json)
    else:
        _change_type(url, action, actor_type, as_json)


def _print_change(reply: JsonObject, as_json: bool) -> None:
    change = msgspec.convert(reply, WorkerChange)
    _print_result(encode_json(reply) if as_json else fleet_output.format_change(change))
    raise typer.Exit(1 if change.running and not change.listening else 0)


def _manage_worker_messages(command: WorkerMessagesCommand, action: Action | None, as_json: bool) -> None:
    if not action:
        messages = eventloop.run(command.list_messages())
        _print_result(encode_json({"messages": messages}) if as_json else fleet_output.format_worker_messages(messages))
        return
    changed_count, left_count = eventloop.run(command.change_messages(action))
    verb = fleet_output.PAST_TENSE[action]
    text = f"{verb} {format_count(changed_count, 'message')}. Left: {left_count}."
    _print_result(encode_json({verb.lower(): changed_count, "failed": left_count}) if as_json else text)


def _change_type(url: str | None, action: Action, actor_type: str, as_json: bool) -> None:
    _run_bulk_job(url, action, f"/admin/types/{escape_segment(actor_type)}/{action}", {}, as_json)


def _run_bulk_job(url: str | None, action: Action, path: str, selection: Mapping[str, object], as_json: bool) -> None:
    """An interrupt closes the connection, which makes the service call no further worker."""
    client, label, failures, done_count = _create_client(url), action.title(), list[Failure](), 0
    try:
        with show_progress_bar(label) as update_bar:
            show_progress = update_bar or create_progress_printer(label)

            def record_progress(line: JsonObject) -> None:
                nonlocal done_count
                progress = msgspec.convert(line, BulkProgress)
                done_count = progress.done
                failures.extend(progress.failures)
                show_progress(progress.done, progress.workers)

            parameters = {**selection, "progress": "true"}
            reply = eventloop.run(
                client.send_request("POST", path, "action", parameters=parameters, on_progress=record_progress)
            )
    except KeyboardInterrupt:
        summary = f"Interrupted after about {format_count(done_count, 'worker')}. Run the command again to continue."
        print(join_lines([summary, *map(format_failure, failures)]), file=sys.stderr)
        raise typer.Exit(INTERRUPTED_EXIT_STATUS) from None
    report = msgspec.convert(reply, BulkReport)
    _print_result(encode_json(reply) if as_json else fleet_output.format_bulk_report(report))
    raise typer.Exit(0 if report.is_clean else 1)
