"""The server as a FastAPI app: its middleware, the API's routes and the operator's."""

from importlib import metadata

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response

from forerun.core.config.settings import Settings
from forerun.core.engine.async_engine import async_engine_with
from forerun.frontends.server import wire
from forerun.frontends.server.guard import Guard
from forerun.frontends.server.options import ServerOptions
from forerun.frontends.server.routes import add_api_routes
from forerun.frontends.server.service import Service


def start_service(settings: Settings, options: ServerOptions) -> Service:
    # A server's users need not trust one another, so they share no text unless the operator says so.
    shares = settings.share_history and "share_history" in settings.model_fields_set
    engine = async_engine_with(settings.model_copy(update={"share_history": shares}))
    try:
        return Service(engine, str(settings.model), options)
    except BaseException:
        engine.close()
        raise


def make_app(service: Service) -> FastAPI:
    # No documentation pages: they would have a browser fetch scripts from elsewhere.
    app = FastAPI(title="forerun", version=metadata.version("forerun"), docs_url=None, redoc_url=None)
    app.add_middleware(Guard, options=service.options)

    add_api_routes(app, service)

    @app.get("/health")
    async def health() -> Response:
        service.engine.check_health()
        return wire.json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.render(await service.engine.stats()), media_type=CONTENT_TYPE_LATEST)

    return app
