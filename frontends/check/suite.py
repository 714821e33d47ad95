"""The checks as a pytest suite."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from forerun.frontends.check.checking import check
from forerun.frontends.check.findings import CLAIMS, CheckReport


class PluginSuite:
    """A pytest suite with one test for each of `forerun check`'s checks. Subclass it as `TestMine` and set `name`."""

    name: ClassVar[str]
    options: ClassVar[Mapping[str, Any] | None] = None
    plugins: ClassVar[Sequence[object]] = ()  # for a plugin that is not installed
    _report: ClassVar[CheckReport]

    def pytest_generate_tests(self, metafunc: Any) -> None:
        if "forerun_check" in metafunc.fixturenames:
            metafunc.parametrize("forerun_check", CLAIMS)

    def test_plugin(self, forerun_check: str) -> None:
        import pytest

        if "_report" not in vars(suite := type(self)):
            suite._report = check(self.name, self.options, plugins=self.plugins)
        findings = [finding for finding in suite._report.findings if finding.check == forerun_check]
        for finding in (finding for finding in findings if finding.status == "failed"):
            pytest.fail(f"{finding.plugin}: {finding.detail}", pytrace=False)
        if not any(finding.status == "passed" for finding in findings):
            pytest.skip(findings[0].detail if findings else "it does not apply")
