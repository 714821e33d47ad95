"""The stages that time the engine."""

import gc
import math
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import forerun
from forerun.core.device.graphs import cold_runs
from forerun.core.loader.quantised.rounding import BITS_PER_WEIGHT
from forerun.kernels.quantised import Scheme
from gpu_methods import DEFAULT, PLAIN, chain, eagle3, fixed_methods
from gpu_results import Stage
from gpu_rig import GPU, Rig, device_seconds, wall_seconds
from kernel_calls import SIZES


def weight_bytes(shape: dict[str, Any], bits: float = 16, output_bits: float = 16) -> int:
    """The matrices that a step must read. Of the embeddings it reads only a few rows."""
    hidden, inner, layers, heads, kv_heads = (shape[name] for name in SIZES)
    layer = 2 * (heads + kv_heads) * shape["head_dim"] + 3 * inner
    return int(hidden * (layers * layer * bits + shape["vocab_size"] * output_bits) / 8)


def bandwidths(size: int) -> dict[str, float]:
    """The best bytes per second of three ways to stream `size` bytes through the device."""
    data = torch.ones(2, size // 8, device=GPU)
    matrix = data.view(torch.bfloat16).view(-1, 4096)
    calls = {
        "sum": data.sum,
        "copy": partial(data[0].copy_, data[1]),
        "matmul": partial(torch.nn.functional.linear, matrix[:1], matrix),
    }
    return {name: size / min(device_seconds(call, 7)) for name, call in calls.items()}


def _floor(rig: Rig) -> dict[str, Any]:
    speeds, size = bandwidths(rig.sizes.streamed), weight_bytes(rig.shape)
    best, each = max(speeds.values()), {name: speed / 1e9 for name, speed in speeds.items()}
    return {"ms per step": size / best * 1e3, "GB": size / 1e9, "GB/s": best / 1e9, "GB/s, by way": each}


def _against(plain: dict[str, Any] | None, figure: dict[str, Any]) -> dict[str, Any]:
    if plain is None:
        return figure
    cost, gain = (figure[key] / plain[key] for key in ("ms per step", "tokens per second"))
    return figure | {"times a plain step": cost, "speed-up": gain}


def aims(stage: Stage, args: Namespace) -> None:
    rig = Rig(args)
    with stage.attempt("memory floor"):
        stage.record("memory floor", _floor(rig))
    for name, method in fixed_methods(rig.shape, args.rows).items():
        with stage.attempt(name), rig.engine(method) as engine:
            figure = _against(stage.figures.get("plain"), rig.decode(engine, 1))
            if floor := stage.figures.get("memory floor"):
                figure["times the floor"] = figure["ms per step"] / floor["ms per step"]
            stage.record(name, figure)


def batches(stage: Stage, args: Namespace) -> None:
    rig = Rig(args)
    for name, method in fixed_methods(rig.shape, args.rows).items():
        with stage.attempt(name), rig.engine(method, rig.batches[-1]) as engine:
            for batch in rig.sizes.batches:
                plain = stage.figures.get(f"plain, batch {batch}")
                stage.record(f"{name}, batch {batch}", _against(plain, rig.decode(engine, batch)))


def drafters(stage: Stage, args: Namespace) -> None:
    """Random weights may loop when greedy, which flatters the default drafter, and give it nothing when sampled.

    Synthetic acceptance cannot judge a tree, so of EAGLE3's trees only the step's time means anything.
    """
    rig = Rig(args)
    trees = eagle3(rig.shape, 16, tree_top_k=4, tree_depth=4)
    runs = {"plain": (PLAIN, (0, 1)), "default drafter": (DEFAULT, (1, 0)), "EAGLE3, tree of 16": (trees, (0,))}
    for name, (method, temperatures) in runs.items():
        with stage.attempt(name), rig.engine(method, rig.batches[-1]) as engine:
            for batch in rig.batches:
                for temperature in temperatures:
                    if method is DEFAULT:
                        rig.fill(engine, batch, temperature=temperature)
                        rig.step(engine, rig.sizes.learning)
                    load = f"{'sampled' if temperature else 'greedy'}, batch {batch}"
                    figure = rig.decode(engine, batch, temperature=temperature)
                    stage.record(f"{name}, {load}", _against(stage.figures.get(f"plain, {load}"), figure))


def _generate(rig: Rig, engine: forerun.Engine, length: int, tokens: int) -> None:
    engine.add_request("one", rig.prompt(length), forerun.SamplingParams(temperature=0, max_tokens=tokens))
    while rig.step(engine, 1):
        pass


def _first_token(rig: Rig, engine: forerun.Engine, length: int) -> dict[str, float]:
    """Each prompt is fresh, so none is found in the prefix cache."""
    read = partial(_generate, rig, engine, length, 1)
    wall_seconds(read, math.ceil(rig.sizes.settled * 0.75))  # it compiles, and captures what it can
    seconds = wall_seconds(read, rig.sizes.blocks)
    return {"ms to the first token": seconds * 1e3, "tokens per second": length / seconds}


def prompts(stage: Stage, args: Namespace) -> None:
    rig = Rig(args)
    longest = min(rig.sizes.long_context, rig.config.max_position_embeddings - rig.sizes.room)
    with rig.engine(context=longest) as engine:
        for length in rig.sizes.prompts:
            with stage.attempt(label := f"prompt of {length}"):
                stage.record(label, _first_token(rig, engine, length))
        stage.record(f"plain, context of {longest}", rig.decode(engine, 1, longest))


def _steps_and_prompts(rig: Rig) -> Iterator[tuple[str, float]]:
    """The milliseconds of each load, from as few engines as can run them."""
    largest = rig.batches[-1]
    context = max(rig.sizes.context, rig.sizes.prompts[-1] // largest)  # so that the longest prompt fits the cache
    with rig.engine(PLAIN, largest, context) as engine:
        for length in rig.sizes.prompts[1:]:
            yield f"prompt of {length}", _first_token(rig, engine, length)["ms to the first token"]
        for batch in rig.batches:
            yield f"plain, batch {batch}", rig.decode(engine, batch)["ms per step"]
    with rig.engine(chain(16)) as engine:
        yield "chain of 16", rig.decode(engine, 1)["ms per step"]


def invariance(stage: Stage, args: Namespace) -> None:
    """The setting is read when a target is loaded, so there are two targets, one after the other."""
    for invariant, column in ((False, "ms with cuBLAS"), (True, "ms with Triton")):
        with stage.attempt(f"batch_invariant={invariant}"):
            for load, milliseconds in _steps_and_prompts(Rig(args, batch_invariant=invariant)):
                figure = stage.figures.get(load, {}) | {column: milliseconds}
                if invariant and "ms with cuBLAS" in figure:
                    figure["times cuBLAS"] = milliseconds / figure["ms with cuBLAS"]
                stage.record(load, figure)
        gc.collect()  # the first target's weights


def _quantised(stage: Stage, rig: Rig, scheme: Scheme, speed: float) -> None:
    size = weight_bytes(rig.shape, BITS_PER_WEIGHT[scheme], BITS_PER_WEIGHT["q8_0"])  # the output layer keeps 8 bits
    floor, plain = size / speed * 1e3, None
    stage.record(f"{scheme}, memory floor", {"ms per step": floor, "GB": size / 1e9, "GB/s": speed / 1e9})
    for name, method in {"plain": PLAIN, "chain of 16": chain(16)}.items():
        with rig.engine(method) as engine:
            if method is PLAIN:
                stage.record(f"{scheme}, prompt of {rig.sizes.context}", _first_token(rig, engine, rig.sizes.context))
            figure = _against(plain, rig.decode(engine, 1))
            stage.record(f"{scheme}, {name}", figure | {"times the floor": figure["ms per step"] / floor})
            plain = plain or figure


def quantised(stage: Stage, args: Namespace) -> None:
    speed = max(bandwidths(Rig(args).sizes.streamed).values())
    for scheme in BITS_PER_WEIGHT:
        with stage.attempt(scheme):
            _quantised(stage, Rig(args, quantization=scheme), scheme, speed)
        gc.collect()  # that target's weights


def startup(stage: Stage, args: Namespace) -> None:
    """Triton's cache is as warm as earlier stages have left it, and making random weights is quicker than reading."""
    rig = Rig(args)
    small = {"max_num_seqs": 1, "max_model_len": 128, "max_num_batched_tokens": 2} if args.rehearse else {}
    start = time.perf_counter()
    with forerun.Engine(**rig.settings | small) as engine:
        torch.cuda.synchronize()
        stage.record("starting", {"seconds": time.perf_counter() - start})
        reply = partial(_generate, rig, engine, rig.sizes.context, rig.sizes.compared)
        for turn in ("first", "second", "third"):
            cold = cold_runs()
            figure = {"seconds": wall_seconds(reply, 1), "captures while timed": cold_runs() - cold}
            stage.record(f"{turn} reply of {rig.sizes.compared} tokens", figure)
