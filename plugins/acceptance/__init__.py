"""The built-in acceptors."""

import forerun
from forerun.plugins.acceptance.greedy import Greedy
from forerun.plugins.acceptance.rejection import Rejection
from forerun.plugins.acceptance.synthetic import Synthetic

_VLLM_KEY = "rejection_sample_method"


@forerun.hookimpl
def register_acceptors(register: forerun.Register) -> None:
    register("greedy", Greedy, default=True)
    spellings = {(_VLLM_KEY, name): {"block_verification": name == "block"} for name in ("standard", "block")}
    register("rejection", Rejection, spellings=spellings)
    register("synthetic", Synthetic, spellings={(_VLLM_KEY, "synthetic"): {}})
