"""On S3, checking a case for training downloads each file once, and a rerun needs only a listing."""

from collections import Counter

from benchmarks import small_phantoms
from omtseg.runs.cases.checking import check_cases, version_of
from omtseg.runs.cases.survey_cache import SurveyCache
from omtseg.runs.folder import Run
from tests.jobs.test_predict_on_s3 import requests  # noqa: F401
from tests.s3 import s3_bucket, s3_server  # noqa: F401


def test_checking_downloads_each_file_once_and_then_none(s3_bucket, requests, tmp_path):  # noqa: F811
    small_phantoms.write(s3_bucket, 2)
    found, cache = small_phantoms.READING.find(s3_bucket, None), SurveyCache(Run(str(tmp_path)))
    # At first, a listing for each label also shows that it is no prediction.
    for expected in ({"ListObjectsV2": 3, "GetObject": 10}, {"ListObjectsV2": 1}):
        requests.clear()
        checked = check_cases(found, cache)
        assert Counter(operation for operation, _ in requests) == expected and not checked.problems
    assert [case.version for case in checked.entries] == list(map(version_of, found.cases))
