"""The stage that runs the tests which use a GPU when there is one."""

import importlib.util
import re
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

from gpu_results import Stage

_TESTS = Path(__file__).resolve().parents[1] / "tests"
# Only these files are collected, as the others import packages that the machine may lack.
_USES_A_GPU = re.compile(r'def \w+\([^)]*\bgpu\b|getfixturevalue\("gpu"\)|TritonKernels')
_CHOSEN = "takes_gpu or triton or captured"
_REHEARSED = "test_padding_writes_only_to_the_scratch_page"


class _Recorder:
    """A pytest plugin that records each failure at once, so that a stage that is stopped still tells of them."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self.counts = Counter(passed=0, failed=0, skipped=0)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self.counts[report.outcome] += 1
            self._stage.figures["so far"] = dict(self.counts)
            self._stage.results.write()
        if report.failed:
            self._stage.fail(report.nodeid, report.longreprtext or "it failed")

    pytest_collectreport = pytest_runtest_logreport


def tests(stage: Stage, args: Namespace) -> None:
    if not importlib.util.find_spec("pytest"):
        stage.skip("pytest is not installed")
        return
    import pytest

    files = [str(path) for path in sorted(_TESTS.rglob("test_*.py")) if _USES_A_GPU.search(path.read_text())]
    options = ["-q", "--tb=short", "--show-capture=log", "--no-summary", "--continue-on-collection-errors"]
    options += ["-o", "addopts=", "-p", "no:cacheprovider", "-k", _REHEARSED if args.rehearse else _CHOSEN]
    if importlib.util.find_spec("xdist") and not args.rehearse:  # compiling for each shape takes most of the time
        options += ["-n", "auto", "--maxprocesses", "12", "--dist", "worksteal"]
    status = pytest.main([*options, *files], [recorder := _Recorder(stage)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise RuntimeError(f"pytest ended with {status!r}")
    del stage.figures["so far"]
    stage.record("in all", dict(recorder.counts))
