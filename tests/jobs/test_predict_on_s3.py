"""On S3 a listing takes the place of most requests, and must miss nothing that they would have shown."""

import botocore.client
import botocore.exceptions
import pytest

from omtseg import storage
from omtseg.data.phantoms import make_phantom, write_phantom
from omtseg.jobs.predict import predict
from omtseg.jobs.predict_case import Predicting
from omtseg.storage import s3
from omtseg.storage.outputs import OutputFolder
from tests.jobs.test_predict import edit_with_itk, erase_a_little
from tests.s3 import s3_bucket, s3_server  # noqa: F401


@pytest.fixture
def requests(monkeypatch):
    made, call = [], botocore.client.BaseClient._make_api_call

    def counted(client, operation, arguments):
        made.append((operation, arguments.get("Key") or arguments.get("Prefix")))
        try:
            return call(client, operation, arguments)
        except botocore.exceptions.BotoCoreError:  # MinIO had closed the connection, so it is sent again
            made.pop()
            raise

    monkeypatch.setattr(botocore.client.BaseClient, "_make_api_call", counted)
    return made


@pytest.fixture
def upload(tmp_path, s3_bucket):  # noqa: F811
    def upload_case(case, seed):
        write_phantom(str(tmp_path / case), make_phantom(seed))
        for path in (tmp_path / case).glob("*.nii.gz"):
            storage.write_bytes(f"{s3_bucket}/{case}/{path.name}", path.read_bytes())

    upload_case("data/a", 50)
    return upload_case


@pytest.fixture
def run_predict(trained_run, s3_bucket, upload):  # noqa: F811
    def run(data="data", out="out", **options):
        return predict(str(trained_run / "model"), f"{s3_bucket}/{data}", f"{s3_bucket}/{out}", **options)

    return run


def test_a_case_costs_nine_requests_and_then_one(run_predict, upload, requests, monkeypatch):
    monkeypatch.setattr("omtseg.report.page.MAX_FIGURES", 1)  # as in a data set with more pictures than the page holds
    for seed, case in enumerate("abc"):
        upload(f"three/{case}", 50 + seed)

    def counted(data):
        requests.clear()
        rows = run_predict(data, f"masks-of-{data}")
        assert all(row["status"] == "ok" for row in rows)
        return len(requests), rows

    (one, _), (three, first) = counted("data"), counted("three")
    assert 4 < (three - one) / 2 <= 9
    (one, _), (three, again) = counted("data"), counted("three")
    assert (three - one) / 2 <= 1
    assert again == [row | {"reused": True} for row in first]


def test_a_rerun_sees_every_change(run_predict, upload, tmp_path, s3_bucket):  # noqa: F811
    mask, picture, local = f"{s3_bucket}/out/a.nii.gz", f"{s3_bucket}/out/figures/a.jpg", tmp_path / "a.nii.gz"
    (first,) = run_predict()
    assert "another model" in run_predict(overrides={"predict.orientations": 1})[0]["message"]

    whole = storage.read_bytes(picture)
    storage.write_bytes(picture, whole[:999])
    assert not run_predict()[0].get("reused")
    assert storage.read_bytes(picture) == whole

    assert not run_predict(probabilities=True)[0].get("reused")
    assert run_predict(probabilities=True)[0]["reused"]

    upload("data/a", 60)
    storage.remove(mask)
    assert run_predict()[0]["wt_ml"] != first["wt_ml"]
    assert not storage.list_files(f"{s3_bucket}/out/probabilities")
    upload("data/a", 50)
    assert run_predict()[0]["wt_ml"] == first["wt_ml"]

    local.write_bytes(storage.read_bytes(mask))
    edit_with_itk(local, erase_a_little)
    storage.write_bytes(mask, local.read_bytes())
    assert run_predict()[0]["status"] == "corrected"
    assert storage.read_bytes(mask) == local.read_bytes()


def test_etags_that_are_no_checksums_are_learnt_by_the_first_rerun(run_predict, requests, monkeypatch):
    monkeypatch.setattr(storage, "usual_etag", lambda _: "not as under KMS")
    run_predict()
    for reads_the_mask in (True, False):
        requests.clear()
        assert run_predict()[0]["reused"]
        assert (("GetObject", "out/a.nii.gz") in requests) == reads_the_mask


@pytest.mark.parametrize("name, status", [("a.nii.gz", "failed"), ("figures/a.jpg", "ok")])
def test_a_users_file_that_comes_after_the_listing_stays(run_predict, s3_bucket, monkeypatch, name, status):  # noqa: F811
    begin = Predicting.begin

    def begin_after_the_user(job, files):
        storage.write_bytes(f"{s3_bucket}/out/{name}", b"mine")
        return begin(job, files)

    monkeypatch.setattr(Predicting, "begin", begin_after_the_user)
    assert run_predict()[0]["status"] == status
    assert storage.read_bytes(f"{s3_bucket}/out/{name}") == b"mine"


def test_a_second_attempt_completes_what_a_killed_worker_left(run_predict, s3_bucket, monkeypatch):  # noqa: F811
    end = Predicting.end

    def end_twice(job, result, plan):
        with monkeypatch.context() as killed, pytest.raises(ZeroDivisionError):
            killed.setattr(OutputFolder, "write_new", lambda *_: 1 / 0)
            end(job, result, plan)
        return end(job, result, plan)

    monkeypatch.setattr(Predicting, "end", end_twice)
    assert run_predict(probabilities=True)[0]["status"] == "ok"
    assert storage.exists(f"{s3_bucket}/out/probabilities/a_probabilities.nii.gz")


def test_a_listing_passes_over_files_that_are_not_asked_for(s3_bucket, requests, monkeypatch):  # noqa: F811
    monkeypatch.setattr(s3, "PAGE_SIZE", 2)
    for name in ("a1", "a1.b", "a2", "z é+1", "z2", *(f"other/{number}" for number in range(12))):
        storage.write_bytes(f"{s3_bucket}/{name}", name.encode())
    expected = {f"{s3_bucket}/{name}": storage.etag(f"{s3_bucket}/{name}") for name in ("a1", "a2", "z é+1", "z2")}
    expected |= dict.fromkeys(f"{s3_bucket}/{name}" for name in ("a0", "a3", "zz"))
    requests.clear()
    assert storage.etags([*expected, "/on/a/disk"]) == expected
    assert len(requests) <= 4


@pytest.mark.parametrize("max_bytes, count", [(3, 1), (2, 3)])
def test_a_held_file_is_downloaded_once_unless_it_is_large(s3_bucket, requests, monkeypatch, max_bytes, count):  # noqa: F811
    monkeypatch.setattr(storage, "MAX_HELD_BYTES", max_bytes)
    storage.write_bytes(path := f"{s3_bucket}/a", b"abc")
    expected = storage.etag(path), storage.digest(path), b"ab"
    requests.clear()
    with storage.holding([path]):
        assert (storage.etag(path), storage.digest(path), storage.read_bytes(path, 2)) == expected
    assert len(requests) == count
