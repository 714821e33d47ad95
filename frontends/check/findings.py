"""The list of checks, and their results."""

import textwrap
from dataclasses import dataclass, field
from typing import Literal

CLAIMS = {
    "exceptions": "it starts, and raises nothing",
    "inputs": "it leaves its inputs as they were",
    "drafts": "its drafts are valid, and within their limits",
    "repetition": "the same call gives the same draft",
    "chunking": "its drafts do not change with how the text arrives",
    "slots": "its drafts do not change when a slot is reused",
    "batching": "its drafts do not change beside other requests",
    "preemption": "its drafts do not change after a preemption",
    "caching": "its drafts do not change after a cached prefix",
    "distribution": "it draws from the distribution that it reports",
    "verdicts": "its verdicts are paths of the draft",
    "picks": "it emits the target's own picks wherever it must",
    "bias": "its output has the target's distribution",
}


@dataclass(frozen=True)
class Finding:
    """The result of one check of one plugin."""

    plugin: str  # its kind and name
    check: str
    status: Literal["passed", "failed", "skipped"]
    detail: str  # what went wrong, or why it was skipped

    def __str__(self) -> str:
        label = "FAILED" if self.status == "failed" else self.status
        detail = textwrap.fill(self.detail, 120, initial_indent=" " * 10, subsequent_indent=" " * 10)
        return f"  {label:<8}{self.check}: {CLAIMS[self.check]}" + f"\n{detail}" * bool(detail)


@dataclass(frozen=True)
class CheckReport:
    """Every finding of a `forerun.check` call. Print it for a readable report."""

    findings: tuple[Finding, ...]

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == "failed"]

    @property
    def passed(self) -> bool:
        return not self.failures

    def __str__(self) -> str:
        lines = []
        for plugin in dict.fromkeys(finding.plugin for finding in self.findings):
            lines += [plugin, *(str(finding) for finding in self.findings if finding.plugin == plugin)]
        idle = any(finding.check == "drafts" and finding.status == "skipped" for finding in self.findings)
        good = "Nothing failed, but it never drafted, so its drafts are UNCHECKED." if idle else "It passes."
        return "\n".join([*lines, good if self.passed else f"It fails {len(self.failures)} of the checks."])


@dataclass
class FindingLog:
    """Keeps one finding per check over all sets of options: the first failure, or else a pass, or else a skip."""

    plugin: str
    circumstances: str = ""  # describes the current run, and is added to a failure's detail
    _findings: dict[str, Finding] = field(default_factory=dict)

    def failed(self, check: str) -> bool:
        return check in self._findings and self._findings[check].status == "failed"

    def fail(self, check: str, detail: str) -> None:
        if not self.failed(check):
            self._findings[check] = Finding(self.plugin, check, "failed", f"{detail} ({self.circumstances})")

    def ran(self, *checks: str) -> None:
        self._findings |= {one: Finding(self.plugin, one, "passed", "") for one in checks if not self.failed(one)}

    def skip(self, reason: str, *checks: str) -> None:
        for check in checks:
            self._findings.setdefault(check, Finding(self.plugin, check, "skipped", reason))

    def findings(self) -> list[Finding]:
        return [self._findings[check] for check in CLAIMS if check in self._findings]
