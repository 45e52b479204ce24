"""Hashing, the store, quoting and keys, without a build around them."""

import errno
import hashlib
import json
import os
import shutil
import subprocess
import tracemalloc
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from htpforge.engine.execute.shell import render
from htpforge.engine.keys.sources import Sources
from htpforge.engine.keys.task_key import TaskKeys
from htpforge.engine.store.content import Hasher, decode_listing, hash_file
from htpforge.engine.store.store import NotStoredError, Store
from htpforge.engine.store.workspace import Memory, Workspace
from htpforge.pipeline.files import settle
from htpforge.pipeline.model import Plan, Task

names = st.text("ab 文.", min_size=1, max_size=3).filter(lambda name: name.strip("."))
trees = st.recursive(
    st.binary(max_size=4), lambda inner: st.dictionaries(names, inner, max_size=3), max_leaves=6
)


def write(path, tree):
    if isinstance(tree, bytes):
        path.write_bytes(tree)
        return
    path.mkdir()
    for name, inner in tree.items():
        write(path / name, inner)


def read(path):
    return path.read_bytes() if path.is_file() else {inner.name: read(inner) for inner in path.iterdir()}


@given(trees, trees)
def test_content_comes_back_as_it_went_in_and_only_equal_content_has_one_ref(tmp_path_factory, one, other):
    folder = tmp_path_factory.mktemp("trees")
    write(folder / "one", one)
    write(folder / "other", other)
    store, hasher = Store(folder / "store"), Hasher(folder / "hashes.json")
    ref = store.add(folder / "one")
    assert ref == hasher.snapshot(str(folder / "one")).ref
    assert (ref == hasher.snapshot(str(folder / "other")).ref) == (one == other)
    store.copy_out(ref, folder / "copy")
    assert read(folder / "copy") == one
    with store.lent({folder / "lent": ref, folder / "again": ref}):
        assert read(folder / "lent") == read(folder / "again") == one


def test_large_and_small_outputs_each_get_their_own_hash(tmp_path):
    tree = {"a": b"a" * 2**21, "b": b"b", "c": b"c" * 2**20, "d": b"a" * 2**21}
    write(tmp_path / "scratch", {"folder": tree, "file": b"e" * 2**20})
    store = Store(tmp_path / "store")
    refs = store.take(tmp_path / "scratch", {"one": "folder", "other": "file"})
    assert store.listing(refs["one"]) == {name: hashlib.sha256(tree[name]).hexdigest() for name in tree}
    assert store.blob_path(refs["other"]).read_bytes() == b"e" * 2**20


def test_the_executable_bit_is_kept(tmp_path):
    (tmp_path / "tool").write_text("#!/bin/sh\necho works")
    (tmp_path / "tool").chmod(0o700)
    store = Store(tmp_path / "store")
    store.copy_out(store.add(tmp_path / "tool"), tmp_path / "copy")
    assert subprocess.check_output([tmp_path / "copy"]) == b"works\n"
    with store.lent({tmp_path / "lent": store.add(tmp_path / "tool")}):
        assert subprocess.check_output([tmp_path / "lent"]) == b"works\n"


def test_a_damaged_blob_is_a_miss_and_is_replaced_when_it_is_stored_again(tmp_path):
    (tmp_path / "file").write_text("good")
    store = Store(tmp_path / "store")
    ref = store.add(tmp_path / "file")
    store.blob_path(ref).chmod(0o644)
    store.blob_path(ref).write_text("evil")
    store.add(tmp_path / "file")
    assert store.blob_path(ref).read_text() == "good"
    store.blob_path(ref).chmod(0o644)
    store.blob_path(ref).write_text("evil")
    with pytest.raises(NotStoredError):
        store.copy_out(ref, tmp_path / "copy")


def test_a_new_blob_that_is_damaged_while_it_is_copied_is_a_miss(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("good")
    store, copy = Store(tmp_path / "store"), shutil.copyfileobj
    blob = store.blob_path(ref := store.add(tmp_path / "file"))

    def copy_damaged(*arguments):
        blob.chmod(0o644)
        blob.write_text("evil")
        copy(*arguments)

    monkeypatch.setattr(shutil, "copyfileobj", copy_damaged)
    with pytest.raises(NotStoredError):
        store.copy_out(ref, tmp_path / "copy")


@pytest.fixture
def stored(tmp_path):
    (tmp_path / "file").write_text("good")
    store = Store(tmp_path / "store")
    return store, store.add(tmp_path / "file")


def damage_quietly(blob):
    """Its size and mtime stay."""
    settle(before := blob.stat())
    blob.chmod(0o644)
    blob.write_text("evil")
    os.utime(blob, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_lent_file_is_the_blob_itself_and_a_run_hashes_it_once(tmp_path, stored):
    store, ref = Store(stored[0].folder), stored[1]
    with mock.patch("htpforge.engine.store.store.hash_file", wraps=hash_file) as hashing:
        for _ in range(3):
            with store.lent({tmp_path / "lent": ref}):
                assert (tmp_path / "lent").samefile(store.blob_path(ref))
    assert hashing.call_count == 1
    assert store.blob_path(ref).stat().st_nlink == 1


def test_a_damaged_or_lost_blob_is_not_lent(tmp_path, stored):
    store, ref = stored
    damage_quietly(store.blob_path(ref))
    for name in ("damaged", "lost"):
        with pytest.raises(NotStoredError), store.lent({tmp_path / name: ref}):
            pytest.fail("it was lent")
        assert not store.has(ref)


def test_a_blob_that_is_damaged_while_it_is_lent_is_a_miss(tmp_path, stored):
    store, ref = stored
    with pytest.raises(NotStoredError), store.lent({tmp_path / "lent": ref}):
        damage_quietly(tmp_path / "lent")
    assert not store.has(ref)


def test_a_store_on_another_file_system_lends_copies(tmp_path, stored):
    store, ref = stored
    refusal = OSError(errno.EXDEV, os.strerror(errno.EXDEV))
    with mock.patch("os.link", side_effect=refusal), store.lent({tmp_path / "lent": ref}):
        assert (tmp_path / "lent").read_text() == "good"
        assert not (tmp_path / "lent").samefile(store.blob_path(ref))


@pytest.mark.parametrize("name", ["../up", "/root", "a/../../up", ""])
def test_a_listing_cannot_name_a_file_outside_its_folder(name):
    with pytest.raises(ValueError, match="bad entry"):
        decode_listing(json.dumps({"version": 1, "files": {name: "0" * 64}}).encode())


def test_a_link_that_leads_back_up_is_an_error_not_a_hang(tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    with pytest.raises(OSError, match="leads back"):
        Hasher(tmp_path / "none.json").snapshot(str(tmp_path), source=True)


def test_hashing_storing_and_restoring_stream(tmp_path):
    with open(tmp_path / "big", "wb") as file:
        file.truncate(40 << 20)
    store = Store(tmp_path / "store")
    tracemalloc.start()
    try:
        Hasher(tmp_path / "none.json").snapshot(str(tmp_path / "big"))
        store.copy_out(store.add(tmp_path / "big"), tmp_path / "copy")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 << 20


@given(st.text("a '\"\\$`();&|*\n#=~é", max_size=8))
def test_a_substitution_is_one_word_even_inside_quotes(word):
    pieces = [
        "# it's\nprintf '%s|' ",
        [word],
        ' "<',
        [word],
        ">\" '<",
        [word],
        ">' \"$(printf %s. ",
        [word],
        ')"',
    ]
    printed = subprocess.check_output(["/bin/sh", "-c", render(pieces)], encoding="utf-8")
    assert printed == f"{word}|<{word}>|<{word}>|{word}.|"


few = st.sampled_from(["a", "b", "a b"])
parts = st.fixed_dictionaries(
    {
        "options": st.dictionaries(few, few | st.booleans() | st.integers(0, 1) | st.lists(few, max_size=2)),
        "outputs": st.dictionaries(few, few),
        "env": st.dictionaries(few, few),
    }
)


@given(parts, parts, st.sampled_from(["options", "outputs", "env"]))
def test_two_tasks_share_a_key_only_if_they_do_the_same(tmp_path_factory, one, changes, part):
    other = one | {part: changes[part]}
    workspace = Workspace(tmp_path_factory.getbasetemp())
    stage = {"uses": "type", "related": [], "has_tools": False, "provenance": False, "freezable": False}
    keys = TaskKeys(Plan("name", {}, {"s": stage}, {}, {}), Sources(workspace, Memory(workspace)))
    keys = {keys.of(Task(name, "s", {}, [], **given)).digest for name, given in (("1", one), ("2", other))}
    assert len(keys) == len({json.dumps(given, sort_keys=True) for given in (one, other)})
