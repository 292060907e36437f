"""The disk store gives back what was put, or nothing."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from primdispatch.host.store import Store


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIMDISPATCH_CACHE_DIR", str(tmp_path / "cache"))
    return Store("records", max_bytes=20_000)


@pytest.mark.parametrize("key", ["plain", "", "../a/b", "é" * 999], ids=range(4))
def test_a_record_outlives_its_writer(store, key, tmp_path):
    assert store.get(key) is None
    assert store.put(key, b"first")
    assert store.put(key, b"second")
    assert Store("records", 4000).get(key) == b"second"
    assert [path.parent for path in tmp_path.rglob("*.record")] == [tmp_path / "cache" / "records"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b"",
        lambda b: b[:-1],
        lambda b: b + b"\0",
        lambda b: b.replace(b"content", b"contend"),
    ],
    ids=["empty", "cut", "grown", "changed"],
)
def test_a_damaged_record_is_absent_until_rewritten(store, damage):
    store.put("key", b"content")
    (path,) = store.folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert store.get("key") is None
    store.put("key", b"content")
    assert store.get("key") == b"content"


def test_a_record_under_another_keys_name_is_absent(store):
    store.put("one", b"content")
    store._path("one").rename(store._path("other"))
    assert store.get("other") is None


def test_the_oldest_records_make_room(store):
    for age in range(20):
        store.put(str(age), bytes(500))
        os.utime(store._path(str(age)), (age, age))
    assert sum(path.stat().st_size for path in store.folder.iterdir()) <= store.max_bytes
    assert (store.get("0"), store.get("19")) == (None, bytes(500))


def test_a_folder_that_cannot_be_made_costs_only_the_record(store, tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    assert not store.put("key", b"content")
    assert store.get("key") is None


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="this system has no POSIX permissions")
def test_a_folder_that_others_can_write_is_not_used(store):
    store.put("key", b"content")
    store.folder.chmod(0o777)
    assert store.get("key") is None
    assert not store.put("key", b"content")


def test_readers_see_only_whole_records(store):
    contents = [bytes([n]) * 300 for n in range(40)]

    def write_and_read(content):
        store.put("key", content)
        return store.get("key")

    with ThreadPoolExecutor(4) as pool:
        seen = set(pool.map(write_and_read, contents))
    if os.name == "nt":  # which opens no file while it is being replaced
        seen.discard(None)
    assert seen
    assert seen <= set(contents)
