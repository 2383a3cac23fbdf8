"""Settings that keep Ray and S3 clients on loopback, and the phantoms and tiny model that many tests share."""

import os
import signal

import pytest

from omtseg.config.process import PROCESS_SETTINGS

os.environ.update(
    PROCESS_SETTINGS,
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="disabled:",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    AWS_EC2_METADATA_DISABLED="true",
    # Most tests run the jobs in their own process. Those in tests/cluster remove this and use real Ray.
    OMTSEG_NO_RAY="1",
)
os.environ.pop("RAY_ADDRESS", None)
# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["OMTSEG_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    """A folder of six labelled phantoms. Copy it before changing it."""
    from omtseg.data.phantoms import write_phantoms

    folder = tmp_path_factory.mktemp("phantoms")
    write_phantoms(str(folder), 6)
    return folder


@pytest.fixture(scope="session")
def trained_run(phantoms, tmp_path_factory):
    """A finished run whose model finds the phantoms' tumours. Copy it before changing it."""
    from omtseg.jobs.train import train
    from tests.tiny import tiny

    folder = tmp_path_factory.mktemp("run")
    train(str(phantoms), str(folder), tiny({"omt.size": 24, "net0.epochs": 30, "train.epochs": 30}))
    return folder


def pytest_sessionfinish(session):
    """In CI every real component is installed, so only tests that need a GPU or the reference folder may skip."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("OMTSEG_REQUIRE_COMPONENTS") and reporter:
        skipped = [
            report
            for report in reporter.stats.get("skipped", [])
            if "OMTSEG_REFERENCE" not in str(report.longrepr) and "cuda" not in report.keywords
        ]
        if skipped:
            reporter.write_line(f"\n{len(skipped)} test(s) skipped for a missing component, which CI does not allow.")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
