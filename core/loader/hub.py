"""How the Hub is reached, and what to tell a user when it refuses."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from huggingface_hub import constants, errors

from forerun.core.config.settings import Settings
from forerun.core.errors import ModelError

RETRY = "check the connection, the disk, HF_TOKEN and HF_HUB_OFFLINE, and try again"
_LOG_IN = "log in with `hf auth login`, or give your access token in HF_TOKEN or `hf_token`"
_REFUSALS = {  # the first that fits is used
    errors.GatedRepoError: f"it is gated; accept its terms at {{page}}, then {_LOG_IN}",
    errors.RepositoryNotFoundError: f"the Hub shows no such repository; check the name, or if it is private, {_LOG_IN}",
    errors.RevisionNotFoundError: "it has no such revision; choose a branch, tag or commit from {page}",
    errors.DisabledRepoError: "the Hub has disabled it; choose another",
    errors.LocalTokenNotFoundError: f"`hf_token` asks for the saved token, and there is none; {_LOG_IN}",
    errors.HFValidationError: "a Hub name has the form owner/name; check the path",
}


class DownloadError(ModelError):
    """A file cannot be fetched from the Hub, though the repository has it or may have it."""


@dataclass(frozen=True)
class HubAccess:
    """Where an engine keeps files from the Hub, and the token that it asks with. None leaves it to the environment."""

    cache_dir: Path | None = None
    token: str | bool | None = field(default=None, repr=False)

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(settings.download_dir and settings.download_dir.expanduser(), settings.hf_token)

    @classmethod
    def current(cls) -> "HubAccess":
        return _current.get(cls())

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Use this for every checkpoint that is opened within, even by a plugin, which is not told the token."""
        before = _current.set(self)
        try:
            yield
        finally:
            _current.reset(before)


_current: ContextVar[HubAccess] = ContextVar("forerun_hub_access")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def way_out(error: Exception, repository: str, retry: str = RETRY) -> str:
    """Word a failed download. The client's own text is left out, as it advises on options that users cannot set."""
    causes = list(_causes(error))
    for kind, advice in _REFUSALS.items():
        if any(isinstance(cause, kind) for cause in causes):
            return advice.format(page=f"{constants.ENDPOINT}/{repository}")
    for cause in causes:
        if isinstance(cause, errors.HfHubHTTPError):
            status = cause.response.status_code
            by_status = {
                401: f"the token is not valid; {_LOG_IN}",
                403: f"{retry}; if it is private or gated, {_LOG_IN}",
            }
            return f"{by_status.get(status, retry)} (the Hub answered {status})"
        if isinstance(cause, OSError) and cause.strerror:
            return f"{retry} ({cause.strerror})"
    return retry
