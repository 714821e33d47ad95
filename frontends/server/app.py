"""The server as a FastAPI app: its middleware, the API's routes and the operator's."""

from importlib import metadata

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp

from forerun.core.config.settings import Settings
from forerun.core.engine.async_engine import async_engine_with
from forerun.frontends.server import wire
from forerun.frontends.server.bodies.defaults import check_defaults
from forerun.frontends.server.guard import Guard, Rescue
from forerun.frontends.server.logs import AccessLog
from forerun.frontends.server.options import SERVER_DEFAULTS, ServerOptions
from forerun.frontends.server.routes import add_api_routes
from forerun.frontends.server.service import Service


def start_service(settings: Settings, options: ServerOptions) -> Service:
    check_defaults(options)
    defaults = {name: value for name, value in SERVER_DEFAULTS.items() if name not in settings.model_fields_set}
    engine = async_engine_with(settings.model_copy(update=defaults))
    try:
        return Service(engine, str(settings.model), options)
    except BaseException:
        engine.close()
        raise


def _under(app: ASGIApp, root: str) -> ASGIApp:
    """Middleware by which routes match with or without `root` before them, as some proxies take it off."""
    return lambda scope, receive, send: app({**scope, "root_path": root}, receive, send)


def _add_middleware(app: FastAPI, options: ServerOptions) -> None:
    """Each wraps those before it, so a preflight needs no key, a page can read any error, and all is logged."""
    app.add_middleware(Guard, options=options)
    app.add_middleware(Rescue)
    if options.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=[method.upper() for method in options.allowed_methods],
            allow_headers=options.allowed_headers,
            allow_credentials=options.allow_credentials,
            expose_headers=["X-Request-Id", "Retry-After"],
        )
    app.add_middleware(AccessLog, options=options)
    if options.root_path:
        app.add_middleware(_under, root=options.root_path)


def make_app(service: Service) -> FastAPI:
    options = service.options
    app = FastAPI(
        title="forerun",
        version=metadata.version("forerun"),
        openapi_url=None if options.disable_fastapi_docs else "/openapi.json",
        docs_url=None,  # the documentation pages would have a browser fetch scripts from elsewhere
        redoc_url=None,
    )
    _add_middleware(app, options)
    add_api_routes(app, service)

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    @app.api_route("/ping", methods=["GET", "HEAD", "POST"], include_in_schema=False)  # SageMaker's name for it
    async def health() -> Response:
        service.engine.check_health()
        return wire.json_response({"status": "ok"})

    @app.get("/version")
    @app.head("/version", include_in_schema=False)
    async def version() -> Response:
        return wire.json_response({"version": app.version})

    @app.get("/metrics")
    @app.head("/metrics", include_in_schema=False)
    async def metrics() -> Response:
        return Response(service.metrics.render(await service.engine.stats()), media_type=CONTENT_TYPE_LATEST)

    return app
