"""The cache's format and its bounds."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from floplens.protocol.reads import Reads
from floplens.store import cache, packing


class Pair(NamedTuple):
    first: object
    second: object


def columns(items):
    return st.lists(items, max_size=3) | st.lists(items, min_size=16, max_size=18)


PLAIN = st.one_of(st.integers(), st.booleans(), st.none(), st.floats(allow_nan=False), st.text(max_size=3))
COLUMNS = st.sampled_from([st.integers(0, 9), st.integers(), st.booleans(), PLAIN]).flatmap(columns)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    COLUMNS | columns(st.builds(Pair, PLAIN, st.lists(st.integers(), max_size=2))) | columns(st.lists(PLAIN))
)
def test_what_is_unpacked_is_what_json_would_give(value):
    assert json.dumps(packing.unpack(packing.pack({"own": value}))) == json.dumps({"own": value})


@pytest.fixture
def keep(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOPLENS_CACHE", str(tmp_path))
    return lambda key, content: cache.keep(key, cache.premises(Reads(), (), {}), {}, content)


def test_the_entries_that_were_unused_for_longest_make_room(keep, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 25_000)
    for key in "ab":
        keep(key, os.urandom(10_000))
    for entry in (tmp_path / "figures").iterdir():
        os.utime(entry, (1, 1))
    assert cache.recall("a", {}, bytes)
    keep("c", os.urandom(10_000))
    assert [key for key in "abc" if cache.recall(key, {}, bytes)] == ["a", "c"]


def test_writers_that_meet_leave_one_whole_entry(keep, tmp_path):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: keep("same", [number] * 9999), range(40)))
    assert len(set(cache.recall("same", {}, list)[0])) == 1
    assert len(list((tmp_path / "figures").iterdir())) == 1
