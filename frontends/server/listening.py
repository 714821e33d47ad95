"""The server's socket and its TLS. Both are set up before the model loads, so that a mistake shows at once."""

import os
import signal
import socket
import ssl
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib import metadata
from pathlib import Path

from forerun.core.config.settings import Settings
from forerun.core.errors import ConfigError
from forerun.frontends.server.logs import announce, log
from forerun.frontends.server.options import ServerOptions


@contextmanager
def _refusing(problem: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError:
        raise ConfigError(problem) from None
    except OSError as error:
        raise ConfigError(f"cannot read a certificate or key ({error.strerror}); check its permissions") from None


def _no_password() -> str:
    raise ConfigError("the private key is encrypted; give --ssl-keyfile one that is not")


def tls_context(options: ServerOptions) -> ssl.SSLContext | None:
    if not (certificate := options.ssl_certfile):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(options.ssl_cert_reqs)
    key = options.ssl_keyfile or certificate
    pair = f"{certificate} must hold a PEM certificate, and {key} its private key"
    with _refusing(f"cannot serve HTTPS: {pair}; check --ssl-certfile and --ssl-keyfile"):
        context.load_cert_chain(certificate, key, _no_password)
    if options.ssl_ca_certs:
        with _refusing(f"{options.ssl_ca_certs} holds no PEM certificate; check --ssl-ca-certs"):
            context.load_verify_locations(options.ssl_ca_certs)
    if options.ssl_ciphers:
        with _refusing(f"{options.ssl_ciphers!r} names no cipher that is available; check --ssl-ciphers"):
            context.set_ciphers(options.ssl_ciphers)
    return context


@contextmanager
def _taking_address(options: ServerOptions) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        place = options.uds or f"{options.host} port {options.port}"
        cause = getattr(error, "strerror", None) or "it is not a valid address"
        flags = "--uds" if options.uds else "--host or --port"
        raise ConfigError(f"cannot listen on {place} ({cause}); choose another {flags}") from None


def _bind_port(options: ServerOptions, cleanup: ExitStack) -> socket.socket:
    family, kind, protocol, _, address = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0]
    bound = cleanup.enter_context(socket.socket(family, kind, protocol))
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
    bound.bind(address)
    return bound


def _bind_file(path: Path, cleanup: ExitStack) -> socket.socket:
    if not hasattr(socket, "AF_UNIX"):
        raise ConfigError("this system has no Unix sockets; drop --uds")
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            try:
                probe.connect(str(path))
            except ConnectionRefusedError:  # a server that was killed has left it behind
                path.unlink()
    bound = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    bound.bind(str(path))
    cleanup.callback(path.unlink, missing_ok=True)
    bound.listen()  # at once, or a second server would take the file for one left behind
    return bound


def require_port(options: ServerOptions) -> None:
    with _taking_address(options), ExitStack() as cleanup:
        _bind_port(options, cleanup)


def url_of(host: str, port: int, secure: bool = False) -> str:
    return f"{'https' if secure else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def serve_here(settings: Settings, options: ServerOptions) -> None:
    """Serve from this process until it is told to stop."""
    tls = tls_context(options)
    with ExitStack() as cleanup:
        with _taking_address(options):
            bound = _bind_file(options.uds, cleanup) if options.uds else _bind_port(options, cleanup)

        log.info("forerun %s is loading %s", metadata.version("forerun"), settings.model)

        import uvicorn  # these import torch, which a mistake must not wait for

        from forerun.frontends.server.app import make_app, start_service

        service = start_service(settings, options)
        cleanup.enter_context(closing(service.engine))
        with _taking_address(options):
            bound.listen(2048)
        # uvicorn drains on a signal and then raises it again, which would skip closing the plugins.
        cleanup.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: sys.exit(0)))
        config = uvicorn.Config(
            make_app(service),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=options.shutdown_timeout,
        )
        config.load()
        config.ssl = tls
        address = bound.getsockname()
        url = f"unix:{address}" if options.uds else url_of(address[0], address[1], tls is not None)
        announce(service.name, url, options)
        uvicorn.Server(config).run([bound])
