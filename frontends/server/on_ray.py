"""The same routes under Ray Serve, with one engine in each replica. Ray does all routing and recovery."""

import asyncio
import logging
import os
import re
import signal
import time
import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from forerun.core.config.settings import Settings
from forerun.core.errors import ConfigError, setting_error
from forerun.frontends.server.listening import require_port, url_of
from forerun.frontends.server.logs import announce, log, logging_to_stderr
from forerun.frontends.server.options import ServerOptions

_QUIET = {"log_level": "CRITICAL", "enable_access_log": False}  # Ray's own log repeats ours, with its state


class _Replica:
    """One Ray Serve replica, with its own engine and routes."""

    async def __init__(self, settings: Settings, options: ServerOptions, threads: int) -> None:  # type: ignore[misc]
        import torch

        from forerun.frontends.server.app import start_service

        self._cleanup = ExitStack()
        self._cleanup.enter_context(logging_to_stderr(options))
        torch.set_num_threads(threads)
        self._service = await asyncio.to_thread(start_service, settings, options)
        self._cleanup.callback(self._service.engine.close)

    def __serve_build_asgi_app__(self) -> Any:
        from forerun.frontends.server.app import make_app

        return make_app(self._service)

    async def check_health(self) -> None:
        self._service.engine.check_health()

    def __del__(self) -> None:
        if hasattr(self, "_cleanup"):
            self._cleanup.close()


def replica_resources(
    settings: Settings, options: ServerOptions, nodes: list[Mapping[str, float]], free: Mapping[str, float]
) -> dict[str, Any]:
    """Return what each replica asks for, given what each node has and what is free on them all."""
    replicas = options.ray_replicas or 1
    has_gpus = any(node.get("GPU") for node in nodes)
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and settings.kernels != "cpu" and has_gpus)
    gpus = (settings.gpu_memory_utilization or 1) if on_gpu else 0
    sizes = [int(node.get("CPU", 0)) for node in nodes if node.get("GPU") or not on_gpu]

    def fit(cpus: int) -> bool:
        return min(sum(size // cpus for size in sizes), free.get("CPU", 0) // cpus) >= replicas

    threads = os.environ.get("OMP_NUM_THREADS", "")
    chosen = options.ray_cpus_per_replica or (int(threads) if threads.isdecimal() else 0)
    cpus = chosen or (1 if on_gpu else max(filter(fit, range(1, max(sizes, default=0) + 1)), default=1))
    # Replicas that share a GPU must fit on it whole.
    whole, part = divmod(free.get("GPU", 0), 1)
    if not fit(cpus) or (gpus and whole * int(1 / gpus) + int(part / gpus + 1e-6) < replicas):
        raise ConfigError(
            f"{replicas} replicas of {cpus} CPUs and {gpus:g} GPUs each do not fit in the {free.get('CPU', 0):g} CPUs "
            f"and {free.get('GPU', 0):g} GPUs that are free; lower --ray-replicas or --ray-cpus-per-replica"
        )
    return {"num_cpus": cpus, "num_gpus": gpus}


def application_name(model: str) -> str:
    """A name that no other deployment has, since Ray would replace that one with ours."""
    return f"forerun-{re.sub(r'[^A-Za-z0-9]+', '-', model)[-40:].strip('-')}-{uuid.uuid4().hex[:8]}"


def start_failure(report: str) -> ConfigError:
    """Pick the cause out of Ray's report, which holds whole tracebacks."""
    if taken := re.search(r'Prefix (\S+) is being used by application "(.*?)"', report):
        return ConfigError(
            f"the application {taken[2]} already serves {taken[1]}; stop it, or give another --root-path"
        )
    report = re.sub(r"\x1b\[\d*m", "", report)
    ours = re.findall(r"(?m)^forerun\.core\.errors\.\w+: (.*)", report)
    others = re.findall(r"(?m)^[\w.]+(?:Error|Exception): .{0,200}", report)
    cause = ours[-1] if ours else f"{others[-1] if others else 'no cause is given'}; try without --ray-replicas"
    return ConfigError(f"the replicas failed to start: {cause}")


def _refuse_misfits(settings: Settings, options: ServerOptions) -> None:
    problems = {
        "heads_dir": options.heads_dir and "a new head would reach only one replica; drop it",
        "trace": settings.trace and options.ray_replicas != 1 and "several replicas cannot write one; drop it",
        "device": settings.device not in ("auto", "cpu", "cuda") and "Ray chooses the GPU; give auto, cpu or cuda",
        "tensor_parallel_size": settings.tensor_parallel_size > 1 and "each replica has one device; set it to 1",
        "port": not options.port and "Ray cannot choose one; give one other than 0",
        "uds": options.uds and "Ray listens only on a port; drop it",
        "ssl_certfile": options.ssl_certfile and "Ray's proxy is shared; drop it, and put a TLS proxy in front",
    }
    for name, problem in problems.items():
        if problem:
            raise setting_error(name, f"with --ray-replicas, {problem}")


def _deploy(ray: Any, serve: Any, settings: Settings, options: ServerOptions, cleanup: ExitStack) -> None:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    resources = replica_resources(settings, options, nodes, ray.available_resources())
    settings = settings.model_copy(update={"device": "cuda" if resources["num_gpus"] else "cpu"})
    model = options.model_names(str(settings.model))[0]
    name = application_name(model)
    host, port = options.host, options.port
    if serve.status().proxies:  # a cluster has one address, which its first application chose
        running = serve.context._get_global_client().http_config
        host, port = running.host, running.port
    else:
        serve.start(http_options={"host": host, "port": port}, logging_config=_QUIET)
    deployment = serve.deployment(
        serve.ingress()(_Replica),
        name=name,
        num_replicas=options.ray_replicas,
        max_ongoing_requests=options.max_queue + 1,  # so that it is the replica that answers 429
        graceful_shutdown_timeout_s=options.shutdown_timeout,
        ray_actor_options=resources,
        logging_config=_QUIET,
    )
    log.info(
        "Ray application: %s; replicas: %s, each with CPUs: %g, GPUs: %g",
        name,
        options.ray_replicas,
        *resources.values(),
    )
    cleanup.callback(serve.delete, name)
    application = deployment.bind(settings, options, resources["num_cpus"])
    try:
        serve.run(application, name=name, route_prefix=options.root_path or "/")
    except RuntimeError as error:  # the cause is in the deployment's status
        status = serve.status().applications.get(name)
        causes = [one.message for one in status.deployments.values()] if status else []
        raise RuntimeError("\n".join([str(error), *causes])) from None
    announce(model, url_of(host, port), options)


def serve_on_ray(settings: Settings, options: ServerOptions) -> None:
    """Serve until interrupted, and then take the application off the cluster."""
    _refuse_misfits(settings, options)
    if not options.ray_address:
        require_port(options)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
        from ray import serve
    except ImportError:
        raise ConfigError("--ray-replicas needs Ray; install it with: pip install 'forerun[ray]'") from None
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    local: dict[str, Any] = {"address": "local", "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    try:
        ray.init(**{"address": options.ray_address} if options.ray_address else local, logging_level="ERROR")
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        log.debug("Ray's report: %s", error)
        problem = f"cannot join a Ray cluster at {options.ray_address!r}; check --ray-address and the cluster's token"
        problem = problem if options.ray_address else "cannot start Ray here"
        raise ConfigError(f"{problem}; --log-level debug shows Ray's report") from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as cleanup:
        cleanup.callback(ray.shutdown)
        try:
            _deploy(ray, serve, settings, options, cleanup)
            while True:
                time.sleep(3600)
        except (RuntimeError, ray.exceptions.RayError) as error:
            log.debug("Ray's report: %s", error)
            raise start_failure(str(error)) from None
        except KeyboardInterrupt:
            pass
