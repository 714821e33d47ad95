"""The stage that shows where a step's time goes at batch 1: by kernel, in the device's pauses, and by host function."""

import cProfile
import json
import pstats
import tempfile
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

import forerun
from gpu_methods import DEFAULT, fixed_methods
from gpu_results import Stage
from gpu_rig import Rig

_METHODS = ("plain", "tree of 16", "default drafter", "EAGLE3, 3 drafted", "DFlash, 15 drafted")
_DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
_FUNCTIONS, _PAUSES = 40, 12


def _ranked(times: dict[str, list[float]], steps: int) -> dict[str, dict[str, float]]:
    ranked = sorted(times.items(), key=lambda entry: -sum(entry[1]))
    return {name: {"count": round(len(each) / steps, 2), "µs": round(sum(each) / steps, 1)} for name, each in ranked}


def timeline(events: list[dict[str, Any]], steps: int) -> dict[str, Any]:
    """Sum a trace's events for one step. A kernel's grid tells its uses apart."""
    events = sorted(events, key=lambda event: event["ts"])
    kernels, pauses = defaultdict(list), defaultdict(list)
    busy_until, last = events[0]["ts"], ""
    for event in events:
        name = f"{event['name']:.110} {event['args'].get('grid', '')}".strip()
        kernels[name].append(event["dur"])
        if event["ts"] > busy_until:
            pauses[f"{last:.60} -> {name:.60}"].append(event["ts"] - busy_until)
        busy_until, last = max(busy_until, event["ts"] + event["dur"]), name
    idle = sum(map(sum, pauses.values()))
    return {
        "launches": len(events) / steps,
        "µs busy": (busy_until - events[0]["ts"] - idle) / steps,
        "µs idle": idle / steps,
        "kernels": _ranked(kernels, steps),
        "pauses": dict(list(_ranked(pauses, steps).items())[:_PAUSES]),
    }


def _device(rig: Rig, engine: forerun.Engine, rehearse: bool) -> dict[str, Any]:
    activity, kinds = (ProfilerActivity.CPU, ("cpu_op",)) if rehearse else (ProfilerActivity.CUDA, _DEVICE_WORK)
    rig.fill(engine, 1)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[activity]) as profiler:
        rig.step(engine, rig.sizes.steps)
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(path := f"{folder}/trace.json")
        events = json.loads(Path(path).read_text())["traceEvents"]
    return timeline([event for event in events if event.get("cat") in kinds], rig.sizes.steps)


def _host(rig: Rig, engine: forerun.Engine) -> dict[str, Any]:
    rig.fill(engine, 1)
    steps = 1
    with cProfile.Profile() as profiler:
        while rig.step(engine, 1) and steps < 2 * rig.sizes.learning:
            steps += 1
    functions = {
        f"{'/'.join(Path(file).parts[-2:])}:{line} {name}": {
            "calls": round(calls / steps, 2),
            "own µs": round(own / steps * 1e6, 1),
            "µs with callees": round(whole / steps * 1e6, 1),
        }
        for (file, line, name), (_, calls, own, whole, _) in pstats.Stats(profiler).stats.items()
    }
    return {
        f"host, by {key}": dict(sorted(functions.items(), key=lambda entry: -entry[1][key])[:_FUNCTIONS])
        for key in ("own µs", "µs with callees")
    }


def profile(stage: Stage, args: Namespace) -> None:
    """The host comes first, as the device's profiler slows every later launch in its process."""
    rig = Rig(args)
    methods = fixed_methods(rig.shape, []) | {"default drafter": DEFAULT}
    for name in _METHODS:
        with stage.attempt(f"{name}, on the host"), rig.engine(methods[name]) as engine:
            stage.record(name, _host(rig, engine))
    for name in _METHODS:
        with stage.attempt(f"{name}, on the device"), rig.engine(methods[name]) as engine:
            if methods[name] is DEFAULT:
                rig.fill(engine, 1)
                rig.step(engine, rig.sizes.learning)
            stage.record(name, _device(rig, engine, args.rehearse) | stage.figures.get(name, {}))
