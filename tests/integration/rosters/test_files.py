import gc
import os
import tracemalloc

import pytest

from dapr_keepalive.core.roster.records import MAX_RECORD_BYTES
from dapr_keepalive.demo.processes import wait_until
from dapr_keepalive.rosters.files import MAX_MIB_BY_SUFFIX
from tests.integration.rosters.reading import RosterReader, read_error, read_ids, read_roster

EXPECTED_IDS = {"0042", "night shift", "São-Paulo"}
SAMPLES = {
    "list.json": '[\n"0042",\n{"id": "night shift"},\n{"id": "São-Paulo", "status": "running"}\n]',
    "Pascal.JSON": """{"Workers": [
        {"Id": "0042", "ActorType": " WorkerActor ", "Status": "Running", "Routing": null},
        {"Id": "night shift", "Status": "RUNNING "},
        {"Id": "S\\u00e3o-Paulo", "Status": "Running", "Routing": "Runtime"},
        {"Id": "resting", "Status": "Stopped"}
    ]}""",
    "export.jsonl": '{"ID": "0042"}\n\n"night shift"\n{"id": "São-Paulo", "actor_type": "WorkerActor"}\n"0042"',
    "typed.yml": "---\nworkers:\n  - 0042  # billing\n  - night shift\n  - id: São-Paulo\n    status: Running",
    "merged.yaml": "on: &on {status: running}\nworkers:\n- {<<: *on, id: 0042}\n- night shift\n- São-Paulo",
}
TEXT_VARIANTS = {
    "unchanged": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n") + "\r\n",
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n  \n") + "\n\n",
}


@pytest.fixture
def write_roster(tmp_path):
    def write_file(name, content):
        (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return {"KEEPALIVE_ROSTER": path}

    return write_file


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
@pytest.mark.parametrize("name", SAMPLES)
def test_line_endings_blank_lines_and_a_byte_order_mark_do_not_change_the_workers(write_roster, name, variant):
    reader = read_roster(**write_roster(name, TEXT_VARIANTS[variant](SAMPLES[name])))
    assert (reader.workers, reader.summary.error) == ({("WorkerActor", name) for name in EXPECTED_IDS}, None)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("name", ["list.json", "export.jsonl", "typed.yml"])
def test_an_encoding_other_than_utf8_is_reported(write_roster, name, encoding):
    error = read_roster(**write_roster(name, SAMPLES[name].encode(encoding))).summary.error
    assert "not UTF-8" in error and "line " in error


def test_unquoted_ids_are_read_verbatim(write_roster):
    ids = ["no", "1e3", "1.10", "0x1F", "12:30", "2024-01-02", "true"]
    assert read_ids(**write_roster("w.yaml", "".join(f"- {name}\n" for name in ids))) == set(ids)
    numbers = ["7", "1.10", "1e3", "123456789012345678901234567890"]
    assert read_ids(**write_roster("w.json", f"[{','.join(numbers)}]")) == set(numbers)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("w.json", '[\n"a",\n007]', "line 3"),
        ("w.json", '["ééé",\n{"id": "é", "load": NaN}]', "line 2, near column 21"),
        ("w.json", '["a",\n"\\ude00",\n"b"]', "line 2"),
        ("w.json", '["a",\n"b"\n\n', "line 2, near column 4, is not JSON: it ends too soon"),
        ("w.json", '"a"\n"b"', "must hold a list"),
        ("w.json", '{"id": "a"}\n{"id": "b"}', "name the file .jsonl"),
        ("w.json", '{"wrokers": []}', "`workers` key"),
        ("w.jsonl", '"old"\n{"id": \n', "line 2"),
        ("w.jsonl", '["a", "b"]', "name the file .json"),
        ("w.jsonl", '[\n"a",\n"b"\n]', "name the file .json"),
        ("w.yaml", "- a\n- b: c: d", "line 2"),
        ("w.yaml", "- a\n- b\x00", "line 2"),
        ("w.yaml", "- id: a\n  id: b", "a key twice"),
        ("w.yaml", "- a\n- *b", "line 2 uses the alias"),
        ("w.yaml", "- a\n- !b", "put it in quotes"),
        ("w.yaml", "- a\n- &b", "put it in quotes"),
        ("w.yaml", "- a\n  - b\n- c", "line 1 has a value that runs on"),
        ("w.yaml", "- a\n---\n- b", "several YAML documents"),
        ("w.yaml", "workers:", "must hold a list"),
        ("w.yaml", "# none yet", "blank"),
        *((f"w{suffix}", " \n", "blank") for suffix in MAX_MIB_BY_SUFFIX),
        *((f"w{suffix}", None, "No such file") for suffix in MAX_MIB_BY_SUFFIX),
    ],
)
def test_a_malformed_blank_or_missing_file_keeps_the_last_good_roster(write_roster, name, content, message):
    env = write_roster(name, '"old"' if name.endswith(("jsonl", "ndjson")) else '["old"]')
    reader = read_roster(**env)
    if content is None:
        env["KEEPALIVE_ROSTER"].unlink()
    else:
        write_roster(name, content)
    assert reader.load_roster().ids == {"old"}
    assert message in reader.summary.error and name in reader.summary.error


def test_failed_loads_do_not_retain_copies_of_the_file(write_roster):
    size = 4 << 20
    reader = RosterReader(**write_roster("w.json", " " * size + "[,]"))
    gc.disable()
    tracemalloc.start()
    try:
        assert all(reader.load_roster().summary.failed for _ in range(3))
        wait_until(lambda: tracemalloc.get_traced_memory()[0] < size, "the file to be freed", 10)
    finally:
        tracemalloc.stop()
        gc.enable()


def test_a_configmap_swap_takes_effect_at_the_next_load(tmp_path):
    (tmp_path / "workers.yaml").symlink_to("..data/workers.yaml")
    reader = RosterReader(KEEPALIVE_ROSTER=tmp_path / "workers.yaml")
    for version in ("first", "second"):
        (tmp_path / version).mkdir()
        (tmp_path / version / "workers.yaml").write_text(f"- {version}")
        (tmp_path / "..next").symlink_to(version)
        (tmp_path / "..next").replace(tmp_path / "..data")
        assert reader.load_roster().ids == {version}


def test_types_that_differ_only_in_case_are_reported(write_roster):
    summary = read_roster(**write_roster("w.yaml", "- a\n- {id: b, actorType: workeractor}")).summary
    assert "'WorkerActor' and 'workeractor' differ only in case" in summary.problems[0]


@pytest.mark.parametrize("suffix", MAX_MIB_BY_SUFFIX)
def test_a_file_over_its_limit_is_rejected_without_being_read(write_roster, suffix):
    env = write_roster(f"w{suffix}", "")
    os.truncate(env["KEEPALIVE_ROSTER"], (MAX_MIB_BY_SUFFIX[suffix] << 20) + 1)
    assert f"limit of {MAX_MIB_BY_SUFFIX[suffix]} MiB" in read_error(**env)


def test_a_record_over_the_limit_is_reported(write_roster):
    oversized_record = '{"id": "huge", "note": "' + "x" * MAX_RECORD_BYTES + '"}'
    assert "line 2 is over the limit of 4 MiB" in read_error(**write_roster("w.jsonl", f'"a"\n{oversized_record}'))
    reader = read_roster(**write_roster("w.json", f'["a", {oversized_record}]'))
    assert (reader.ids, reader.summary.problems) == ({"a"}, ["record 2: it is over the limit of 4 MiB for a record"])


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".yaml"])
def test_deep_nesting_is_rejected(write_roster, suffix):
    assert "nest" in read_error(**write_roster(f"w{suffix}", "[" * 100_000 + "]" * 100_000))


def test_exponentially_growing_aliases_are_never_expanded(write_roster):
    levels = [f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]" for n in range(1, 30)]
    reader = read_roster(
        **write_roster("w.yaml", "\n".join(["l0: &l0 x", *levels, "workers: [a, {id: b, status: *l29}, *l29]"]))
    )
    assert (reader.ids, reader.summary.skipped) == ({"a"}, {"not_running": 1, "malformed": 1})


def test_aliases_over_the_limit_are_rejected(write_roster):
    wide_mapping = ", ".join(f"k{number}: v" for number in range(5000))
    assert "aliases past the limit" in read_error(
        **write_roster("w.yaml", f"- &wide {{{wide_mapping}}}\n" + "- *wide\n" * 2000)
    )
