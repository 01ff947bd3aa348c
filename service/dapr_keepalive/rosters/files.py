"""Reads a roster from a JSON, JSON Lines or YAML file. Each load reopens the path, and so sees a replaced file."""

import io
import re
from collections.abc import Generator, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import msgspec

from dapr_keepalive.core.errors import RosterError, SettingError
from dapr_keepalive.core.roster.records import (
    MAX_RECORD_BYTES,
    Batch,
    ParseFailure,
    ReadFailure,
    normalize_name,
    parse_record,
)
from dapr_keepalive.rosters.threaded import BATCH_SIZE, ThreadedSource
from dapr_keepalive.rosters.yaml_text import read_yaml

MAX_MIB_BY_SUFFIX = {".json": 128, ".jsonl": 4096, ".ndjson": 4096, ".yaml": 16, ".yml": 16}

_NumberedRecords = Iterator[tuple[int, Any]]

_BLANK_MESSAGE = "it is blank; write [] to say that there are no workers"
_NO_LIST_MESSAGE = "it must hold a list, or one `workers` key with a list"
_JSON_LINES_ADVICE = "put one record on each line, or name the file .json"
_MALFORMED_PATTERN = re.compile(r"JSON is malformed: (.*) \(byte (\d+)\)")
_NOT_UTF8_PATTERN = re.compile("[\udc80-\udcff]")


class FileRoster(ThreadedSource):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.name = str(path)
        self._path = path
        self._suffix = path.suffix.lower()
        if self._suffix not in MAX_MIB_BY_SUFFIX:
            raise SettingError(
                f"KEEPALIVE_ROSTER: it must be a URL, or a path that ends in {', '.join(MAX_MIB_BY_SUFFIX)}"
            )

    def iter_batches(self) -> Generator[Batch]:
        try:
            if self._path.stat().st_size > (limit := MAX_MIB_BY_SUFFIX[self._suffix]) << 20:
                raise RosterError(f"{self.name} could not be read: it is over the limit of {limit} MiB for such a file")
            yield from parse_batches(self.name, self._path.open("rb"), self._suffix)
        except OSError as error:
            raise RosterError(f"{self.name} could not be read: {error.strerror}") from error


def parse_batches(name: str, stream: BinaryIO, suffix: str) -> Generator[Batch]:
    """Yield the records in `stream`, in the format that `suffix` names, and then close `stream`."""
    try:
        # Escaping bad bytes lets the message name their line.
        with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape") as file:
            records = _READERS[suffix](file, name)
            while records_by_number := dict(islice(records, BATCH_SIZE)):
                yield Batch(list(records_by_number.values()), list(records_by_number), is_plain_list=True)
    except RecursionError as error:
        raise RosterError(f"{name} could not be read: it is nested too deeply") from error
    except ValueError as error:
        raise RosterError(f"{name} could not be read: {error}") from error


def _read_text(file: TextIO) -> str:
    text = file.read()
    if not text.isascii() and (match := _NOT_UTF8_PATTERN.search(text)):
        line = 1 + text.count("\n", 0, match.start())
        raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8")
    return text


def _extract_workers(document: Any) -> Any:
    if not isinstance(document, dict):
        return document
    values = [value for key, value in document.items() if normalize_name(key) == "workers"]
    return values[0] if len(values) == 1 else None


def _read_json(file: TextIO, _name: str) -> _NumberedRecords:
    """Split the list first and parse each record lazily, so that a large file never blocks the event loop for long."""
    text = _read_text(file)
    try:
        entries = _extract_workers(msgspec.json.decode(text, type=list[msgspec.Raw] | dict[str, msgspec.Raw]))
        if not isinstance(entries, list):
            entries = msgspec.json.decode(entries or b"null", type=list[msgspec.Raw])
    except msgspec.ValidationError as error:
        raise ValueError(_NO_LIST_MESSAGE) from error
    except ValueError as error:
        raise ValueError(_describe_json_error(error, text) if text.strip() else _BLANK_MESSAGE) from error
    return enumerate(map(parse_record, entries), start=1)


def _describe_json_error(error: ValueError, text: str) -> str:
    """Describe `error` by line and column. The parser gives only a byte offset, or none at the end of `text`."""
    raw = text.rstrip().encode()
    match = _MALFORMED_PATTERN.fullmatch(str(error))
    cause, end = (match[1], int(match[2])) if match else ("it ends too soon", len(raw))
    if cause == "trailing characters":
        cause += "; for one record on each line, name the file .jsonl"
    line = 1 + raw.count(b"\n", 0, end)
    column = 1 + len(raw[raw.rfind(b"\n", 0, end) + 1 : end].decode(errors="ignore"))
    return f"line {line}, near column {column}, is not JSON: {cause}"


def _read_lines(file: TextIO, name: str) -> _NumberedRecords:
    """A line that is not JSON may be any worker's record, so it is a `ReadFailure`, which removes no worker."""
    is_blank = True
    for number, line in enumerate(iter(partial(file.readline, MAX_RECORD_BYTES + 1), ""), start=1):
        data = parse_record(line)
        if type(data) is ParseFailure:
            if len(line) > MAX_RECORD_BYTES:
                raise ValueError(f"line {number} is over the limit of {MAX_RECORD_BYTES >> 20} MiB for a record")
            if line.isspace():
                continue
            if is_blank and line.strip() in ("[", "{"):
                raise ValueError(f"line {number} opens a value that spans lines; {_JSON_LINES_ADVICE}")
            yield number, ReadFailure(f"line {number} of {name}: {data.problem}")
        elif type(data) is not list:
            yield number, data
        elif data:
            raise ValueError(f"line {number} holds a list; {_JSON_LINES_ADVICE}")
        is_blank = False
    if is_blank:
        raise ValueError(_BLANK_MESSAGE)


def _read_yaml(file: TextIO, _name: str) -> _NumberedRecords:
    if (document := read_yaml(_read_text(file))) is None:
        raise ValueError(_BLANK_MESSAGE)
    if not isinstance(entries := _extract_workers(document), list):
        raise ValueError(_NO_LIST_MESSAGE)
    return enumerate(entries, start=1)


_READERS = {".json": _read_json, ".jsonl": _read_lines, ".ndjson": _read_lines, ".yaml": _read_yaml, ".yml": _read_yaml}
