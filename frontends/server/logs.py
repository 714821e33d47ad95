"""The server's log: where it goes, and a line with an id for each HTTP request. It never holds users' text."""

import logging
import re
import time
import traceback
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forerun.frontends.server.options import ServerOptions

log = logging.getLogger("forerun.server")
_access = logging.getLogger("forerun.access")
_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)  # what a client's own id may be
_CLIENT_LEFT = 499  # nginx's status for a request that nobody waited for


class _Formatter(logging.Formatter):
    """Writes each message on one line, with nothing in it that a terminal would obey."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record)
        return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)


def _level(name: str) -> int:
    return logging.DEBUG if name == "trace" else logging.getLevelNamesMapping()[name.upper()]


@contextmanager
def logging_to_stderr(options: ServerOptions) -> Iterator[None]:
    """Set up the log of a process that is only a server."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    own, http = _level(options.log_level), _level(options.uvicorn_log_level or options.log_level)
    # At INFO, uvicorn only repeats that the server has started.
    levels = {"forerun": own, _access.name: http, "uvicorn": logging.WARNING if http == logging.INFO else http}
    with ExitStack() as undo:
        for name, level in levels.items():
            logger = logging.getLogger(name)
            undo.callback(logger.setLevel, logger.level)
            undo.callback(vars(logger).update, handlers=logger.handlers, propagate=logger.propagate)
            logger.handlers, logger.propagate = [handler], False
            logger.setLevel(level)
        yield


def announce(name: str, url: str, options: ServerOptions) -> None:
    """Log that the server is ready. A port that it has chosen is told at any level, as nothing else would tell it."""
    level = logging.INFO if options.port else max(logging.INFO, log.getEffectiveLevel())
    key = "an API key is required" if options.api_key else "no API key is required"
    log.info("Access: %s; origins allowed: %s", key, ", ".join(options.allowed_origins) or "none")
    log.log(level, "Serving %s%s on %s", name, f" under {options.root_path}" if options.root_path else "", url)


def route_of(scope: Scope) -> str:
    """A request's path without the root path, which a proxy may or may not have taken off."""
    path, root = scope["path"], scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


def log_failure(scope: Scope, error: Exception) -> None:
    """Log where an unexpected error arose. Its message is left out, as that may quote the request."""
    frames = traceback.extract_tb(error.__traceback__)
    places = " < ".join(f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in reversed(frames))
    log.error("request %s failed with %s at %s", scope["state"]["request_id"], type(error).__name__, places)


class AccessLog:
    """Middleware that gives each request an id, returns that in a header, and logs the request when it ends."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self.app, self.options = app, options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _ID.fullmatch(given) else uuid.uuid4().hex
        scope["state"] = {**scope.get("state", {}), "request_id": request_id}
        # Under Ray, its proxy adds the header.
        header = [] if self.options.ray_replicas else [(b"x-request-id", request_id.encode())]
        status, whole, start = _CLIENT_LEFT, False, time.monotonic()

        async def noting(message: Message) -> None:
            nonlocal status, whole
            if message["type"] == "http.response.start":
                status, message = message["status"], {**message, "headers": [*message.get("headers", ()), *header]}
            else:
                whole = not message.get("more_body")
            await send(message)

        try:
            return await self.app(scope, receive, noting)
        finally:
            self._log(scope, status, whole, time.monotonic() - start)

    def _log(self, scope: Scope, status: int, whole: bool, seconds: float) -> None:
        options = self.options
        hushed = options.disable_uvicorn_access_log or route_of(scope) in options.disable_access_log_for_endpoints
        if status >= 500 or not hushed:
            # The query is left out, since clients put keys there. A proxy's header may have named the client.
            texts = ((scope.get("client") or ["-"])[0], scope["method"], scope["path"])
            shown = [quote(str(text)[:100], safe="/:", errors="replace") for text in texts]
            level = logging.ERROR if status >= 500 else logging.INFO
            ending = "" if whole else " unfinished"
            request_id = scope["state"]["request_id"]
            _access.log(level, '%s "%s %s" %d%s %.3fs id=%s', *shown, status, ending, seconds, request_id)
