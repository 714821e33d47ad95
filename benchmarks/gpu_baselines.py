"""The stages that time other code: transformers' `generate`, and each kernel's PyTorch reference beside the kernel."""

import statistics
from argparse import Namespace
from collections.abc import Callable
from functools import partial

import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM, Qwen3ForCausalLM  # noqa: F401  (slow to import)

from forerun.kernels.reference import ReferenceKernels
from gpu_results import Stage
from gpu_rig import GPU, Rig, device_seconds, wall_seconds
from kernel_calls import all_calls


def transformers(stage: Stage, args: Namespace) -> None:
    rig = Rig(args)
    with GPU:
        model = AutoModelForCausalLM.from_config(rig.config, dtype=rig.config.dtype).eval()

    def generate(batch: int, count: int) -> None:
        ids = torch.randint(rig.config.vocab_size, (batch, rig.sizes.context), device=GPU)
        options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        model.generate(ids, attention_mask=torch.ones_like(ids), **options)

    steps = 2 * rig.sizes.steps
    for batch in rig.batches:
        with stage.attempt(label := f"batch {batch}"):
            generate(batch, 1 + steps)  # attention may make a plan for each length that it meets
            first, whole = (wall_seconds(partial(generate, batch, count), 1) for count in (1, 1 + steps))
            step = (whole - first) / steps
            figure = {"ms per step": step * 1e3, "tokens per second": batch / step}
            stage.record(label, figure | {"ms to the first token": first * 1e3})


def _replayed(call: Callable[[], object], calls: int, repeats: int) -> float:
    """The time of one call inside a graph, as the engine runs it."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=torch.cuda.graph_pool_handle()):
        for _ in range(calls):
            call()
    return statistics.median(device_seconds(graph.replay, repeats)) / calls


def kernels(stage: Stage, args: Namespace) -> None:
    """The kernels are those that an engine would choose, so a model of one layer is loaded to have them."""
    rig = Rig(args)
    sizes, ours = rig.sizes, Rig(Namespace(**vars(args) | {"override": args.override | {"num_hidden_layers": 1}}))
    kinds = (ours.target.kernels, ReferenceKernels(GPU, rig.config.dtype))
    both = (all_calls(kind, rig.shape, sizes.context, rig.batches[-1]) for kind in kinds)
    for (name, call), (_, reference) in zip(*both, strict=True):
        with stage.attempt(name):
            figure = {"µs in a graph": _replayed(call, sizes.steps, sizes.blocks) * 1e6}
            stage.record(name, figure | {"µs for the reference": wall_seconds(reference, min(sizes.blocks, 3)) * 1e6})
