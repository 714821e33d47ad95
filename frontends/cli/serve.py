"""`forerun serve`."""

import contextlib
import os
import signal
import socket
import sys
from functools import partial
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from forerun.core.config.settings import API_KEY_VARIABLE, Settings, load_settings
from forerun.core.errors import ConfigError, explain
from forerun.frontends.cli.flags import ConfigFile, engine_flags, flags_from, given, with_shortcuts
from forerun.frontends.server.options import DRAIN_SECONDS, ServerOptions

_ray_option = partial(typer.Option, rich_help_panel="Ray Serve")


def _bind(options: ServerOptions) -> socket.socket:
    """Bind the port without listening yet, so that one in use is refused before the model loads."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        place = f"{options.host} port {options.port}"
        raise ConfigError(f"cannot listen on {place} ({error}); choose another --host or --port") from None
    return bound


def _serve_here(settings: Settings, options: ServerOptions) -> None:
    with _bind(options) as bound:
        import uvicorn  # these import torch, which --help must not wait for

        from forerun.frontends.server.app import make_app, start_service

        with contextlib.closing((service := start_service(settings, options)).engine):
            bound.listen(2048)
            host, port = bound.getsockname()[:2]
            # uvicorn drains on a signal and then raises it again, which would skip closing the plugins.
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
            print(f"Serving {service.name} on http://{f'[{host}]' if ':' in host else host}:{port}", file=sys.stderr)
            app = make_app(service)
            config = uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=DRAIN_SECONDS)
            uvicorn.Server(config).run([bound])


@engine_flags
@flags_from(ServerOptions, "Server")
def serve(
    config: ConfigFile = None,
    ray_replicas: Annotated[int | None, _ray_option(min=1, help="Run this many engines under Ray Serve.")] = None,
    ray_address: Annotated[
        str | None, _ray_option(help="Of an existing cluster, or 'auto'. Default: start one here.")
    ] = None,
    **flags: Any,
) -> None:
    settings = load_settings(config, with_shortcuts(flags))
    try:
        key = {"api_key": os.environ[API_KEY_VARIABLE]} if os.environ.get(API_KEY_VARIABLE) else {}
        options = ServerOptions.model_validate(key | given(flags, ServerOptions))
    except ValidationError as error:
        raise ConfigError(explain(error, ServerOptions, "flag")) from None
    if ray_replicas and options.heads_dir:
        raise ConfigError("a new head would reach only one replica; drop --heads-dir or --ray-replicas")
    if ray_replicas:
        from forerun.frontends.server.on_ray import serve_on_ray

        serve_on_ray(settings, options, ray_replicas, ray_address)
    elif ray_address:
        raise ConfigError("--ray-address has no effect without --ray-replicas; add that")
    else:
        _serve_here(settings, options)
