"""Any roster content results in workers, counted skips or a `RosterError`."""

import json
from contextlib import suppress

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from dapr_keepalive.core.errors import RosterError
from dapr_keepalive.core.model import Limits
from dapr_keepalive.core.roster.classify import Rules
from dapr_keepalive.core.roster.load import RosterLoad
from dapr_keepalive.core.roster.records import Batch
from dapr_keepalive.core.schedule.scheduler import Scheduler
from dapr_keepalive.rosters.files import FileRoster
from dapr_keepalive.rosters.keys import KeyPattern

KEYWORDS = st.sampled_from(["id", "ID", "status", "actor_type", "routing", "spec", "running", "runtime", "{}", ""])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | KEYWORDS | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS, inner, max_size=5),
    max_leaves=8,
)
RECORDS = st.dictionaries(
    st.sampled_from(["id", "ID", "status", "Status", "actorType", "routing"]),
    st.sampled_from(["a", "running", "runtime", "", 1, True, None, []]),
)
SYNTAX_TOKENS = [
    *"[]{}:,\"'-#&*!?|>\\ \n\r\t\0\ufeffé7",
    "- ",
    ": ",
    "<<",
    "&a ",
    "*a",
    "---",
    "id",
    '"id"',
    "workers",
    "null",
]
FILE_CONTENTS = st.lists(st.sampled_from(SYNTAX_TOKENS), max_size=25).map(lambda tokens: "".join(tokens).encode())
SERIALIZERS = {
    ".json": json.dumps,
    ".jsonl": lambda ids: "\n".join(json.dumps(name, ensure_ascii=False) for name in ids),
    ".yaml": lambda ids: yaml.safe_dump(ids, default_style='"'),
}


def assert_counts_consistent(batches, rules):
    load = RosterLoad(scheduler := Scheduler(Limits()), rules)
    for batch in batches:
        load.apply_batch(batch, 0)
    summary = load.finish_summary()
    ids = [name for type_state in scheduler.types.values() for name in type_state.table]
    assert summary.records - sum(summary.skipped.values()) == summary.workers == len(ids)
    assert all(isinstance(name, str) and name for name in [*ids, *scheduler.types])
    return summary, {
        (actor_type, name) for actor_type, type_state in scheduler.types.items() for name in type_state.table
    }


@given(st.lists(VALUES | RECORDS, max_size=6), st.booleans(), st.sampled_from(["id", "spec.id"]), st.booleans())
def test_a_record_is_a_worker_or_a_counted_skip_regardless_of_batching(values, is_plain_list, id_field, has_keys):
    def create_batch(start, stop):
        keys = [f"k{row}" for row in range(start, stop)]
        return Batch(values[start:stop], keys, keys if has_keys else [], is_plain_list=is_plain_list)

    rules = Rules(id_field=id_field)
    single_batch_result = assert_counts_consistent([create_batch(0, len(values))], rules)
    assert single_batch_result == assert_counts_consistent(
        [create_batch(row, row + 1) for row in range(len(values))], rules
    )
    assert single_batch_result[0].records == len(values)


@pytest.mark.parametrize("suffix", SERIALIZERS)
@given(content=FILE_CONTENTS | st.binary(max_size=30) | VALUES.map(lambda value: json.dumps([value]).encode()))
def test_any_file_is_parsed_or_raises_a_roster_error(tmp_path, suffix, content):
    (path := tmp_path / f"w{suffix}").write_bytes(content)
    with suppress(RosterError):
        assert_counts_consistent(FileRoster(path).iter_batches(), Rules())


@pytest.mark.parametrize("suffix", SERIALIZERS)
@given(ids=st.lists(st.text(min_size=1), min_size=1, max_size=4))
def test_ids_survive_a_round_trip_through_a_file(tmp_path, suffix, ids):
    (path := tmp_path / f"w{suffix}").write_text(SERIALIZERS[suffix](ids), encoding="utf-8")
    assert [data for batch in FileRoster(path).iter_batches() for data in batch.data] == ids


@given(st.text("a.*%_[\\(|$"), st.text(min_size=1), st.text("a.*%_[\\(|$"))
def test_an_id_survives_a_round_trip_through_a_key_pattern(prefix, name, suffix):
    pattern = KeyPattern(prefix + "{id}" + suffix)
    assert pattern.create_batch([(pattern.format_key(name), None)]).ids == [name]
