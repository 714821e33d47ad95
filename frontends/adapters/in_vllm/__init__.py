"""Runs token-only proposers inside vLLM. Every process of vLLM's imports this file, so it imports nothing of ours."""

import logging


def register() -> None:
    """The `vllm.general_plugins` entry point. It names the method `forerun`, whose code is loaded only if chosen."""
    try:
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

        register_speculative_method("forerun", f"{__name__}.config.ForerunSpeculatorConfig")
    except ImportError:  # before 0.34 there is `custom_class`, which needs no registering
        pass
    except Exception as error:  # vLLM would stop, even for a user who has not chosen forerun
        logging.getLogger("forerun").warning("vLLM cannot use the speculative method 'forerun': %r", error)
