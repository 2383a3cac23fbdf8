import errno
import os
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omtseg import storage
from omtseg.data.case import read_case
from omtseg.data.find.discovery import find_cases
from omtseg.data.phantoms import write_phantoms
from omtseg.errors import InputError
from omtseg.storage import s3, s3_client
from omtseg.storage.tables import read_csv, write_csv
from tests.s3 import s3_bucket, s3_server  # noqa: F401


@pytest.fixture(params=["local", "s3"])
def root(request, tmp_path):
    return str(tmp_path) if request.param == "local" else request.getfixturevalue("s3_bucket")


@pytest.fixture
def bucket(request):
    return request.getfixturevalue("s3_bucket")


@pytest.mark.parametrize("name", ["a b", "scan[1]*?", "脳 #1 50%+"])
def test_names_are_literal(root, name):
    path, other = storage.join(root, name, name), storage.join(root, "scan1x", "scan1x")
    storage.write_bytes(path, b"abc")
    storage.write_bytes(other, b"")
    assert (storage.read_bytes(path), storage.read_bytes(path, 2), storage.read_bytes(path, 99)) == (
        b"abc",
        b"ab",
        b"abc",
    )
    assert storage.read_bytes(other, 5) == b""
    assert storage.list_files(storage.parent(path)) == {path: 3}
    storage.remove(path)
    assert storage.list_files(root) == {other: 0}


def test_changes_show_at_once(root):
    path = storage.join(root, "run", "a.json")
    assert not storage.exists(path)
    assert storage.list_files(storage.join(root, "run")) == {}
    storage.write_json(path, {"γ": 1})
    first = storage.digest(path)
    storage.write_json(path, {"γ": 2})
    storage.write_bytes(storage.join(root, "run-2", "b"), b"x")
    assert storage.read_json(path) == {"γ": 2}
    assert storage.digest(path) != first
    assert storage.exists(path) and storage.exists(storage.join(root, "run"))
    assert not storage.exists(storage.join(root, "ru"))
    assert list(storage.list_files(storage.join(root, "run"))) == [path]
    storage.remove(path)
    storage.remove(path)
    for read in (storage.read_bytes, storage.digest):
        with pytest.raises(FileNotFoundError):
            read(path)


def test_the_digest_is_that_of_the_content_in_either_store(root):
    path = storage.join(root, "file")
    storage.write_bytes(path, b"abc")
    assert storage.digest(path) == "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"  # FIPS 180
    assert storage.etag(path) == ("900150983cd24fb0d6963f7d28e17f72" if storage.is_remote(root) else None)  # its MD5


def assert_that_one_rival_creates(folder):
    path = storage.join(folder, "new", "lock")
    with ThreadPoolExecutor(6) as pool:
        won = list(pool.map(lambda rival: storage.create_bytes(path, bytes([rival])), range(6)))
    assert won.count(True) == 1
    assert storage.read_bytes(path) == bytes([won.index(True)])
    assert storage.list_files(folder) == {path: 1}


def test_one_of_several_rivals_creates_a_file(root):
    assert_that_one_rival_creates(root)


def test_one_rival_creates_a_file_on_a_disk_without_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    assert_that_one_rival_creates(str(tmp_path))
    assert os.listdir(tmp_path / "new") == ["lock"]


def test_cases_are_read_from_either_store(root):
    write_phantoms(storage.join(root, "my scans"), 2, shape=(16, 18, 16), spacing_mm=(8, 8, 8), scheme="msd")
    cases = [read_case(files, with_labels=True) for files in find_cases(storage.join(root, "my scans/")).cases]
    assert [(case.name, case.task.name) for case in cases] == [("phantom-0-000", "msd"), ("phantom-0-001", "msd")]


def test_links_are_followed_but_not_in_circles(tmp_path):
    storage.write_bytes(f"{tmp_path}/elsewhere/file", b"x")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/case").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    assert storage.list_files(f"{tmp_path}/data") == {f"{tmp_path}/data/case/file": 1}


def test_cross_linked_folders_are_listed_once_under_their_own_names(tmp_path):
    for number in range(7):
        storage.write_bytes(f"{tmp_path}/case{number}/file", b"x")
        for other in range(7):
            (tmp_path / f"case{number}/link{other}").symlink_to(tmp_path / f"case{other}")
    (tmp_path / "a-shortcut").symlink_to(tmp_path / "case3")
    assert list(storage.list_files(str(tmp_path))) == [f"{tmp_path}/case{number}/file" for number in range(7)]


def test_a_case_that_links_into_a_hidden_folder_keeps_its_name(tmp_path):
    storage.write_bytes(f"{tmp_path}/.store/abc/file", b"x")
    (tmp_path / "case").symlink_to(tmp_path / ".store/abc")
    assert list(storage.list_files(str(tmp_path))) == [f"{tmp_path}/case/file"]


def test_a_write_that_runs_out_of_room_leaves_the_old_file_and_nothing_else(tmp_path):
    storage.write_bytes(f"{tmp_path}/model", b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, limits[1]))
    try:
        with pytest.raises(storage.StorageError, match=r"model.*Free some space"):
            storage.write_bytes(f"{tmp_path}/model", bytes(1 << 17))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == ["model"]
    assert storage.read_bytes(f"{tmp_path}/model") == b"old"


def test_a_file_being_written_is_not_listed(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(
        os, "fsync", lambda _: seen.append((len(os.listdir(tmp_path)), storage.list_files(str(tmp_path))))
    )
    storage.write_bytes(f"{tmp_path}/file", b"x")
    assert seen == [(1, {})]


def test_listings_are_paged(bucket, monkeypatch):
    monkeypatch.setattr(s3, "PAGE_SIZE", 3)
    paths = [f"{bucket}/many/{index}" for index in range(8)]
    for path in paths:
        storage.write_bytes(path, b"x")
    assert list(storage.list_files(f"{bucket}/many")) == paths


OPERATIONS = [
    storage.read_bytes,
    storage.exists,
    storage.list_files,
    storage.digest,
    lambda path: storage.write_bytes(path, b"x"),
]


@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_wrong_credentials_fail_without_retries_or_secrets(bucket, monkeypatch, variable):
    monkeypatch.setenv(variable, "hunter2hunter2")
    for operation in OPERATIONS:
        with pytest.raises(storage.StorageError, match="credentials") as caught:
            operation(f"{bucket}/file")
        assert "hunter2" not in str(caught.value)


def test_a_missing_bucket_is_named(bucket):
    for operation in OPERATIONS:
        with pytest.raises(storage.StorageError, match=r"no bucket 'test-\w+-typo'"):
            operation(f"{bucket}-typo/file")


def test_an_outage_is_waited_out_but_not_for_ever(bucket, request, monkeypatch):
    server = request.getfixturevalue("s3_server")
    storage.write_bytes(f"{bucket}/before", b"1")
    server.stop()
    restart = threading.Thread(target=lambda: (time.sleep(1), server.start()))
    try:
        with monkeypatch.context() as patch, pytest.raises(storage.OutageError, match="unavailable"):
            patch.setattr(s3_client, "PATIENCE_S", 0.2)
            storage.read_bytes(f"{bucket}/before")
    finally:
        restart.start()
    storage.write_bytes(f"{bucket}/during", b"22")
    restart.join()
    assert storage.list_files(bucket) == {f"{bucket}/before": 1, f"{bucket}/during": 2}


@pytest.mark.parametrize("path", ["s3://key:hunter2@bucket/scans", "ftp://key:hunter2@host/scans"])
def test_addresses_that_we_do_not_take_are_not_echoed(path):
    with pytest.raises(InputError) as caught:
        storage.absolute(path)
    assert "hunter2" not in str(caught.value)


def test_formulas_are_neutralised_and_numbers_are_not(tmp_path):
    write_csv(f"{tmp_path}/t.csv", [{"case": "=1+1", "x": -0.5}, {"case": "-2+3", "x": None, "y": "@a"}])
    assert (tmp_path / "t.csv").read_text() == "case,x,y\n'=1+1,-0.5,\n'-2+3,,'@a\n"


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.fixed_dictionaries({"=a": st.text("=+-@'\"\t\r\n, 1é"), "b": st.text()}), max_size=3))
def test_reading_a_table_undoes_writing_it(tmp_path_factory, rows):
    path = f"{tmp_path_factory.getbasetemp()}/table.csv"
    write_csv(path, rows)
    assert read_csv(path) == rows
