import gzip
import itertools
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from omtseg import storage
from omtseg.errors import InputError
from omtseg.storage import outputs
from omtseg.storage.outputs import OutputFolder, locked
from tests.s3 import s3_bucket, s3_server  # noqa: F401

FIRST_RELEASE = zipfile.ZipFile(Path(__file__).parents[1] / "fixtures/format-1.zip")


@pytest.fixture(params=["disk", "s3"])
def out(request, tmp_path):
    return OutputFolder(request.getfixturevalue("s3_bucket") if request.param == "s3" else str(tmp_path))


def test_only_our_own_files_are_replaced_or_removed(out, caplog):
    out.write("a/t.csv", b"first")
    assert out.write("a/t.csv", b"second") == out.path("a/t.csv")
    out.require(["a/t.csv", "absent.csv"])
    storage.write_bytes(out.path("a/t.csv"), b"edited")
    with pytest.raises(InputError, match=r"a/t\.csv"):
        out.require(["a/t.csv"])
    assert out.read("a/t.csv") is None
    assert out.write("a/t.csv", b"third") == out.path("a/t.omtseg.csv")
    assert "t.omtseg.csv" in caplog.text
    storage.write_bytes(out.path("a/t.omtseg.csv"), b"edited too")
    out.write("a/t.csv", b"fourth")
    assert out.read("a/t.csv") == b"fourth"
    out.remove("a/t.csv")
    assert sorted(map(storage.read_bytes, storage.list_files(out.path("a")))) == [b"edited", b"edited too"]


@pytest.mark.parametrize("name", ["history.csv", "validation.csv", "model/README.md"])
def test_the_first_releases_files_are_ours_until_edited(tmp_path, name):
    out, content = OutputFolder(str(tmp_path)), FIRST_RELEASE.read(f"run/{name}")
    storage.write_bytes(out.path(name), content)
    assert out.read(name) == content
    for edited in (content + b"my remark\n", content.replace(b"\n", b",mine\n", 1)):
        storage.write_bytes(out.path(name), edited)
        assert out.is_users(name)


@pytest.mark.parametrize("writes_before_the_kill", range(3))
def test_a_kill_never_makes_our_file_a_users(tmp_path, monkeypatch, writes_before_the_kill):
    out, writes = OutputFolder(str(tmp_path)), itertools.count()
    storage.write_bytes(out.path("validation.csv"), FIRST_RELEASE.read("run/validation.csv"))

    def mortal(write):
        def written(*arguments):
            if next(writes) == writes_before_the_kill:
                raise KeyboardInterrupt
            return write(*arguments)

        return written

    for name in ("write_bytes", "create_bytes"):
        monkeypatch.setattr(storage, name, mortal(getattr(storage, name)))
    with pytest.raises(KeyboardInterrupt):
        out.write("validation.csv", b"new")
    assert not out.is_users("validation.csv")


def test_writers_at_once_never_take_each_other_for_a_user(out):
    with ThreadPoolExecutor(4) as threads:
        paths = set(threads.map(lambda number: out.write("history.csv", b"%d" % (number % 5)), range(24)))
    assert paths == {out.path("history.csv")}


def test_a_lock_loses_no_update(out):
    path = out.path("count")
    storage.write_bytes(path, b"")

    def add_one(_):
        with locked(path):
            storage.write_bytes(path, storage.read_bytes(path) + b"1")

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add_one, range(12)))
    assert storage.read_bytes(path) == b"1" * 12


def test_the_lock_of_a_killed_process_is_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "ABANDONED_LOCK_SECONDS", 0.1)
    with locked(str(tmp_path / "t")):
        (lock,) = tmp_path.iterdir()
    lock.write_bytes(b"left behind")
    with locked(str(tmp_path / "t")):
        assert lock.read_bytes() != b"left behind"
    assert not lock.exists()


def test_a_cut_table_is_restored_but_deleted_rows_are_an_edit(tmp_path):
    out, table = OutputFolder(str(tmp_path)), b"a,b\r\n1,22\r\n3,44\r\n"
    out.write("t.csv", table)
    edits = []
    for length in range(len(table)):
        (tmp_path / "t.csv").write_bytes(table[:length])
        if out.read("t.csv") is None:
            edits.append(table[:length])
        assert (tmp_path / "t.csv").read_bytes() == (table[:length] if table[:length] in edits else table)
    assert edits == [b"a,b", b"a,b\r\n", b"a,b\r\n1,22", b"a,b\r\n1,22\r\n", table[:-2], table[:-1]]
    for edited in (table + b"my remark", b"a,b\r\n1,99\r\n3,"):
        (tmp_path / "t.csv").write_bytes(edited)
        assert out.is_users("t.csv")


@pytest.mark.parametrize(
    "name, whole, edited",
    [
        ("a.jpg", b"\xff\xd8 our picture \xff\xd9", b"\xff\xd8 retouched \xff\xd9 and a trailer"),
        ("a.nii.gz", gzip.compress(b"ours" * 9), gzip.compress(b"mine")),
        ("report.html", b"<!doctype html>\n<p>Our results\n</html>", b"<!doctype html>\n<p>Mine\n</html>\nsigned"),
        ("README.md", b"Text\n```\na: 1\nb: 2\nc: 3\n```\n", b"Text\n"),
        ("status.json", b'{\n"a": 1,\n"b": 2\n}', b'{\n"a": 1, mine'),
    ],
    ids=range(5),
)
def test_a_damaged_result_is_replaced_and_an_edited_one_is_not(tmp_path, name, whole, edited):
    out = OutputFolder(str(tmp_path))
    out.write(name, whole)
    for damaged in (b"", whole[: len(whole) // 2], bytes(len(whole))):
        (tmp_path / name).write_bytes(damaged)
        assert out.write(name, whole) == out.path(name)
    (tmp_path / name).write_bytes(edited)
    assert out.write(name, whole) != out.path(name)
    assert (tmp_path / name).read_bytes() == edited
