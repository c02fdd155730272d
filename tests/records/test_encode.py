import json
from itertools import repeat

from stream_pv.records.encode import DecisionColumns, encode_in_runs, encode_lines


def encode_each(columns):
    return [value for run in encode_in_runs(columns) for value in run]


def columns(ids=('"é\n', 10**25), **optional):
    return DecisionColumns(
        id=ids,
        score=[0.93, 0.0],
        decision=["reject", "accept"],
        p0=[0.004, 1.0],
        p1=[0.71, 1e-9],
        state=repeat("ready"),
        level0=repeat(0.05),
        level1=None,
        n0=[2000, 0],
        n1=repeat(300),
        position=repeat(0),
        **optional,
    )


def test_a_decision_has_the_documented_form():
    assert encode_each(columns(["e1"])) == [
        b'{"id":"e1","score":0.93,"decision":"reject","p0":0.004,"p1":0.71,"state":"ready",'
        b'"p0_level":0.05,"p0_window":2000,"p1_window":300,"calibration_position":0}'
    ]


def test_optional_fields_are_written_only_where_they_apply():
    batch = columns(segment=["PT", None], model_version=["v2", None], audit=[True, False])
    first, second = map(json.loads, encode_each(batch))
    assert first.items() - second.items() >= {("segment", "PT"), ("audit", True)}
    assert first.keys() - second.keys() == {"segment", "model_version", "audit"}


def test_lines_hold_the_same_records_with_ids_unchanged():
    lines = encode_lines(columns()).splitlines()
    assert lines == encode_each(columns())
    assert [json.loads(line)["id"] for line in lines] == ['"é\n', 10**25]


def test_no_decisions_give_no_bytes():
    assert encode_lines(columns([])) == b""
