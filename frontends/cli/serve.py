"""`forerun serve`."""

import os
from typing import Annotated, Any

import typer

from forerun.core.errors import ConfigError
from forerun.frontends.cli import Version
from forerun.frontends.cli.arguments import UNUSED
from forerun.frontends.cli.flags import ConfigFile, engine_flags, flags_from, given, with_shortcuts
from forerun.frontends.server.listening import serve_here
from forerun.frontends.server.logs import log, logging_to_stderr
from forerun.frontends.server.options import SERVER_DEFAULTS, ServerOptions, load_server

_PANELS = {"allow": "Browsers", "ssl_": "TLS", "_log": "Log", "log_": "Log", "ray_": "Ray Serve"}  # by a name's part


def _panel(name: str) -> str:
    return next((panel for part, panel in _PANELS.items() if part in name), "Server")


@engine_flags(defaults=SERVER_DEFAULTS)
@flags_from(ServerOptions, _panel)
def serve(
    context: typer.Context,
    model_tag: Annotated[str | None, typer.Argument(metavar="MODEL", help="As --model.", show_default=False)] = None,
    config: ConfigFile = None,
    version: Version = False,
    **flags: Any,
) -> None:
    if model_tag is not None:
        if flags["model"] not in (None, model_tag):
            raise ConfigError("two models are named, one with --model and one without; drop either")
        flags["model"] = model_tag
    settings, options, unused = load_server(config, with_shortcuts(flags) | given(flags, ServerOptions))
    if settings.tensor_parallel_size > 1 and not options.ray_replicas:
        from forerun.core.parallel.follower import follow_if_launched

        follow_if_launched(settings)  # only rank 0 takes the port
    with logging_to_stderr(options):
        if unused := [*unused, *context.meta[UNUSED]]:
            log.info("These arguments of vLLM's have no effect here: %s", ", ".join(dict.fromkeys(unused)))
        if os.environ.get("VLLM_API_KEY") and not options.api_key:
            log.warning("VLLM_API_KEY is not read, so this server requires no key; set FORERUN_API_KEY")
        if options.ray_replicas:
            from forerun.frontends.server.on_ray import serve_on_ray

            serve_on_ray(settings, options)
        else:
            serve_here(settings, options)
