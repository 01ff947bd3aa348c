"""Tests the classification of records, and how a load applies it to the roster."""

import pytest

from dapr_keepalive.core.model import Limits, WorkerId
from dapr_keepalive.core.names import MAX_NAME_LENGTH, Shard
from dapr_keepalive.core.roster.classify import Classifier, Rules
from dapr_keepalive.core.roster.load import MAX_TYPES, RosterLoad
from dapr_keepalive.core.roster.records import Batch, ReadFailure, parse_record
from dapr_keepalive.core.schedule.scheduler import Scheduler
from tests.rig.fakes import create_keyed_batch

WORKER_A = WorkerId("WorkerActor", "a")


def classify_records(batch, **rules):
    """Return the `WorkerId` or the skip reason of each record in `batch`."""
    classifications = Classifier(Rules(**rules)).classify_batch(batch)
    return [skip.reason if skip else WorkerId(actor_type, name) for actor_type, name, skip in classifications]


def classify_json(text, *, is_plain_list=False, key_id=None, key_type=None, **rules):
    return classify_records(
        Batch([parse_record(text)], [1], [key_id] if key_id else [], [key_type] if key_type else [], is_plain_list),
        **rules,
    )[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"id": "a", "status": "running"}', WORKER_A),
        ('{"ID": "a", "Status": " Running ", "ROUTING": null}', WORKER_A),
        ('{"id": "a", "actor-type": " Mail ", "status": "running"}', WorkerId("Mail", "a")),
        ('{"id": 1.10, "status": "running"}', WorkerId("WorkerActor", "1.10")),
        ('{"id": " A ", "status": "running"}', WorkerId("WorkerActor", " A ")),
        (r'"{\"id\": \"a\", \"status\": \"running\"}"', WORKER_A),
        ('{"id": "a"}', "not_running"),
        ('{"id": "a", "status": ["running"]}', "not_running"),
        ('{"id": "a", "status": "running", "routing": "local"}', "not_routed"),
        ('{"id": true, "status": "running"}', "malformed"),
        ('{"id": "", "status": "running"}', "malformed"),
        ('{"id": "a", "actorType": {}, "status": "running"}', "malformed"),
        pytest.param(f'{{"id": "{"x" * (MAX_NAME_LENGTH + 1)}"}}', "malformed", id="long id"),
        ('"a"', "malformed"),
        ("{", "malformed"),
    ],
)
def test_a_stored_record_is_classified_by_its_fields(text, expected):
    assert classify_json(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"a"', WORKER_A),
        ('{"id": "a", "actorType": "WorkerActor", "routing": null}', WORKER_A),
        ('{"id": "a", "actorType": "WorkerActor", "Status": null}', "not_running"),
        ('{"id": "a", "state": "stopped"}', "not_running"),
        ("null", "malformed"),
    ],
)
def test_a_listed_record_defaults_to_running_only_if_it_has_no_other_fields(text, expected):
    assert classify_json(text, is_plain_list=True) == expected


def test_the_key_supplies_the_id_and_type_that_the_record_lacks():
    assert classify_json('{"status": "running"}', key_id="k", key_type="Mail") == WorkerId("Mail", "k")
    assert classify_json('{"id": "a", "status": "running"}', key_id="k") == WORKER_A
    assert classify_json("null", key_id="k") == "no_record"
    assert classify_json('{"status": "running"}', key_id="k", key_type="T" * (MAX_NAME_LENGTH + 1)) == "malformed"


def test_records_in_one_batch_may_spell_their_fields_differently():
    records = [{"Id": "a", "STATUS": "running"}, {"ID": "b", "id": "a", "status": "running"}, {"ID": "a", "Id": "b"}]
    assert classify_records(Batch(records, range(3)), running_values=frozenset({"running", "missing"})) == [
        WORKER_A,
        WORKER_A,
        WORKER_A,
    ]


def test_dotted_paths_resolve_in_nested_objects_and_json_strings():
    for spec in ('{"Run_State": "running"}', r'"{\"runState\": \"running\"}"'):
        assert classify_json(f'{{"id": "a", "Spec": {spec}}}', status_field="spec.runState") == WORKER_A
    assert classify_json('{"id": "a", "spec": 3}', status_field="spec.runState") == "not_running"


def test_a_listed_record_with_other_fields_next_to_its_nested_id_does_not_default_to_running():
    assert classify_json('{"spec": {"id": "a"}}', is_plain_list=True, id_field="spec.id") == WORKER_A
    assert (
        classify_json('{"spec": {"id": "a", "state": "off"}}', is_plain_list=True, id_field="spec.id") == "not_running"
    )


def test_a_numeric_enum_is_not_confused_with_a_boolean():
    batch = Batch([{"id": "a", "status": status} for status in (1, True, "1", 1.0)], range(4))
    assert classify_records(batch, running_values=frozenset({"1"})) == [
        WORKER_A,
        "not_running",
        WORKER_A,
        "not_running",
    ]


def test_a_worker_belongs_to_one_shard():
    results = [classify_json('"a"', is_plain_list=True, shard=Shard(index, 3)) for index in range(3)]
    assert (results.count(WORKER_A), results.count("other_shard")) == (1, 2)


def create_record(name, status="running", key=None, **fields):
    return key or name, {"id": name, "status": status, **fields}


def run_load(scheduler, *batches, error=None):
    load = RosterLoad(scheduler, Rules())
    for batch in batches:
        load.apply_batch(create_keyed_batch(batch), 0)
    if not error:
        list(load.prune_absent_workers(0))
    return load.finish_summary(error)


@pytest.mark.parametrize(
    ("batch", "error", "remaining_ids"),
    [
        ([create_record("a")], None, "a"),
        ([create_record("a"), ("b", ReadFailure("down"))], None, "ab"),
        ([create_record("a"), ("", ReadFailure("down"))], None, "abc"),
        ([create_record("a", key="other"), ("b", ReadFailure("down"))], None, "abc"),
        ([create_record("a", "stopped"), create_record("d")], "down", "bcd"),
        ([create_record("a"), create_record("a", "stopped")], None, "a"),
        ([create_record("a", "stopped"), create_record("a")], None, "a"),
    ],
)
def test_a_worker_is_removed_only_if_the_load_shows_it_stopped_or_absent(batch, error, remaining_ids):
    run_load(scheduler := Scheduler(Limits()), [create_record(name) for name in "abc"])
    run_load(scheduler, batch, error=error)
    assert set(scheduler.types["WorkerActor"].table) == set(remaining_ids)


@pytest.mark.parametrize(("status", "worker_count"), [("running", 1), ("stopped", 0)])
def test_an_unread_record_does_not_hide_a_later_one_with_its_id(status, worker_count):
    run_load(scheduler := Scheduler(Limits()), [create_record("a")])
    summary = run_load(scheduler, [("a", ReadFailure("down"))], [create_record("a", status)])
    assert summary.workers == len(scheduler.types["WorkerActor"].table) == worker_count


def test_duplicates_count_once_within_and_across_batches():
    summary = run_load(
        Scheduler(Limits()),
        [create_record("a"), create_record("a")],
        [create_record("a"), create_record("a", actorType="Mail")],
    )
    assert (summary.records, summary.workers, summary.skipped) == (4, 2, {"duplicate": 2})


def test_the_first_ten_malformed_records_are_reported_in_order():
    malformed_records = [(f"k{number}", [None, 7, {"id": ""}][number % 3]) for number in range(14)]
    summary = run_load(Scheduler(Limits()), malformed_records[:7], malformed_records[7:13], malformed_records[13:])
    assert [problem.split(":")[0] for problem in summary.problems] == [f"'k{number}'" for number in range(10)]


def test_types_above_the_limit_are_skipped():
    summary = run_load(
        Scheduler(Limits()), [create_record("a", actorType=f"T{number}") for number in range(MAX_TYPES + 1)]
    )
    assert (summary.workers, summary.skipped) == (MAX_TYPES, {"malformed": 1})
