"""The same routes under Ray Serve, with one engine in each replica. Ray does all routing and recovery."""

import asyncio
import os
import signal
import sys
import time
from typing import Any

from forerun.core.config.settings import Settings
from forerun.core.errors import ConfigError, describe
from forerun.frontends.server.options import DRAIN_SECONDS, ServerOptions

_NAME = "forerun"


class _Replica:
    """One Ray Serve replica, with its own engine and routes."""

    async def __init__(self, settings: Settings, options: ServerOptions) -> None:  # type: ignore[misc]
        from forerun.frontends.server.app import start_service

        self._service = await asyncio.to_thread(start_service, settings, options)

    def __serve_build_asgi_app__(self) -> Any:
        from forerun.frontends.server.app import make_app

        return make_app(self._service)

    async def check_health(self) -> None:
        self._service.engine.check_health()

    def __del__(self) -> None:
        if hasattr(self, "_service"):
            self._service.engine.close()


def _resources(settings: Settings, replicas: int, cluster: dict[str, float], nodes: list[Any]) -> dict[str, Any]:
    if settings.device not in ("auto", "cpu", "cuda"):
        raise ConfigError("setting 'device': Ray gives each replica its own GPU; choose auto, cpu or cuda")
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and settings.kernels != "cpu" and "GPU" in cluster)
    kind = "GPU" if on_gpu else "CPU"
    if (have := int(cluster.get(kind, 0))) < replicas:
        raise ConfigError(f"each replica needs a {kind}, and the cluster has {have}; lower --ray-replicas")
    if on_gpu:
        return {"num_gpus": 1}
    # Ray gives a replica a thread for each of its CPUs.
    sizes = [int(node["Resources"].get("CPU", 0)) for node in nodes if node["Alive"]]
    return {"num_cpus": max(n for n in range(1, max(sizes) + 1) if sum(size // n for size in sizes) >= replicas)}


def serve_on_ray(settings: Settings, options: ServerOptions, replicas: int, address: str | None) -> None:
    """Serve until interrupted, and then take the application off the cluster."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
        from ray import serve
    except ImportError:
        raise ConfigError("--ray-replicas needs Ray; install it with: pip install 'forerun[ray]'") from None
    if (settings.trace and replicas > 1) or not options.port:
        raise ConfigError("under Ray, give a --port other than 0, and 'trace' only to a single replica")
    try:
        local: dict[str, Any] = {"address": "local", "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
        ray.init(**{"address": address} if address else local)
    except (ConnectionError, ValueError) as error:
        raise ConfigError(f"cannot reach the Ray cluster ({describe(error)}); check --ray-address") from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        deployment = serve.deployment(
            serve.ingress()(_Replica),
            name=_NAME,
            num_replicas=replicas,
            max_ongoing_requests=options.max_queue + 1,  # so that it is the replica that answers 429
            graceful_shutdown_timeout_s=DRAIN_SECONDS,
            ray_actor_options=_resources(settings, replicas, ray.cluster_resources(), ray.nodes()),
        )
        serve.start(http_options={"host": options.host, "port": options.port})
        try:
            serve.run(deployment.bind(settings, options), name=_NAME)
            print(f"Serving {replicas} replicas on http://{options.host}:{options.port}", file=sys.stderr)
            while True:
                time.sleep(3600)
        except RuntimeError as error:
            raise ConfigError(f"the replicas failed to start: {error}") from None
        except KeyboardInterrupt:
            pass
        finally:
            serve.delete(_NAME)
    finally:
        ray.shutdown()
