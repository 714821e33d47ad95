"""Reads each prompt once for all engines, and puts its KV pages in their prefix caches."""

from functools import lru_cache
from typing import Any

import forerun
from forerun.core.config.settings import Settings
from forerun.core.errors import ConfigError

_MEMORY_SHARE = 0.3  # of what is free; beyond it, prompts are read again


class PromptReader:
    """Does the target's reading of prompts, which is the same work in every engine. A proposer still does its own."""

    def __init__(self, target: Any, settings: Settings, longest: int) -> None:
        from forerun.core.device import hardware
        from forerun.core.engine.engine import engine_on

        own = {"speculative_config": {"method": "none"}, "observers": {}, "warm_up": False, "max_num_seqs": 1}
        if target.split or not settings.enable_prefix_caching:
            raise ConfigError("--read-once needs prefix caching and a single device; drop it")
        self._engine = engine_on(target, settings.model_copy(update=own | {"kv_cache_tokens": longest + 128}))
        core = self._engine._core
        if core.runner.kv.states or core.runner.kv.windows:
            self._engine.close()
            raise ConfigError("--read-once cannot share sliding windows or recurrent states; drop it")
        room = _MEMORY_SHARE * hardware.free_bytes(target.kernels.device)
        self._pages = lru_cache(int(room / (longest * core.kv_bytes_per_token)) + 1)(self._read)

    @staticmethod
    def check(name: str, engine: Any) -> None:
        """Refuse an engine that would have to read the prompts again, on its own clock."""
        core = engine._core
        if core.runner.taps or core.runner.kv.windows:
            needs = "the hidden states" if core.runner.taps else "the sliding windows"
            raise ConfigError(f"{name} needs {needs} of each prompt, which --read-once does not keep; drop that flag")

    def _read(self, ids: tuple[int, ...]) -> tuple[list[bytes], Any]:
        """Return the keys of a prompt's full pages, and a copy of them."""
        engine = self._engine
        prompt, params = {"prompt_token_ids": list(ids)}, forerun.SamplingParams(max_tokens=1)
        engine.add_request("", prompt, params)
        while engine.has_unfinished_requests():
            engine.step()
        core = engine._core
        pages = list(core.scheduler.cache.find(engine._prepare("", prompt, params, None).completions[0]).pages)
        return [core.runner.kv.blocks.key_of(page) for page in pages], core.runner.kv.pages.data[pages]

    def lend(self, ids: list[int], engine: Any) -> None:
        """Cache a prompt in an engine that has a free slot, as if it had served that prompt without a proposer."""
        keys, data = self._pages(tuple(ids))
        kv = engine._core.runner.kv
        for index, page in kv.blocks.adopt(keys):
            kv.pages.data[page] = data[index]

    def close(self) -> None:
        self._pages.cache_clear()
        self._engine.close()
