"""Logs what an engine has settled on, where the settings left it the choice."""

import torch

from forerun.core.config.settings import Settings
from forerun.core.engine.core import EngineCore
from forerun.core.errors import logger
from forerun.core.registry.plugin_set import PluginSet, Target
from forerun.kernels.interface import BLOCK


def log_summary(settings: Settings, target: Target, plugins: PluginSet, core: EngineCore) -> None:
    inputs = core.input_processor
    model, device = target.model, target.kernels.device
    checkpoint, dtype = target.checkpoint, str(model.weight_dtype).removeprefix("torch.")
    dtype = checkpoint.rounding or (checkpoint.quantised and checkpoint.stored_as) or dtype
    place = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device
    logger.info("Model: %s, in %s, on %s with %d threads", model.name, dtype, place, torch.get_num_threads())
    if target.split:
        ranks = target.split.ranks
        logger.info("Tensor parallelism: %d ranks, over %s", ranks.size, "NCCL" if ranks.capturable else "gloo")
    logger.info(
        "Context: %d tokens; KV cache: %d tokens (%.2f GB); at most %d completions at once; prefix caching: %s",
        inputs.max_model_len,
        inputs.kv_cache_tokens,
        inputs.kv_cache_tokens * core.kv_bytes_per_token / 1e9,
        settings.max_num_seqs,
        "on" if settings.enable_prefix_caching else "off",
    )
    if windows := (kv := core.runner.kv).windows:
        logger.info("Sliding windows of %d tokens: room for %d tokens", windows.window, windows.pages * BLOCK)
    if kv.states:
        logger.info("Snapshots of recurrent state: room for %d", kv.room.spare)
    if plugins.proposers:
        logger.info(
            "Speculation: %s; draft size: %s; %s (%s); shared history: %s",
            ", ".join(one.method.label for one in plugins.proposers),
            plugins.fixed_nodes or "set by the budget",
            plugins.acceptor_name,
            "lossless" if plugins.acceptor.lossless else "lossy",
            "on" if settings.share_history else "off",
        )
        if plugins.standby:
            logger.info("On standby for some requests: %s", ", ".join(one.method.label for one in plugins.standby))
    else:
        logger.info("Speculation: none")
    defaults = ", ".join(f"{name}={value}" for name, value in model.sampling_defaults.items())
    logger.info("Sampling defaults from the model or its overrides: %s", defaults or "none")
