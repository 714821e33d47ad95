"""The speculator that vLLM 0.34 and later run for the method `forerun`. B is the batch's size, and K a draft's."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from forerun.core.api.proposer import Admission
from forerun.core.errors import describe, logger
from forerun.core.loader.tokenizer import Tokenizer
from forerun.frontends.adapters.in_vllm.drafter import Drafter, Request, Target, plan
from forerun.frontends.adapters.in_vllm.params import ParamsReader


def _tokenizer(model_config: Any) -> Tokenizer | None:
    try:
        wrapped = cached_tokenizer_from_config(model_config)
        return None if wrapped is None else Tokenizer(wrapped)
    except Exception as error:  # some of vLLM's tokenizers are not transformers'
        logger.warning("proposers go without a tokenizer, so a prediction must be in ids: %s", describe(error))
        return None


class ForerunSpeculator(BaseSpeculator):
    """Reads new tokens from vLLM's request states, and drafts on the host with forerun's token-only proposers."""

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        model, spec = vllm_config.model_config, vllm_config.speculative_config
        chosen = plan(spec.num_speculative_tokens, spec.speculator_options, vllm_config.additional_config)
        target = Target(model.model, model.get_vocab_size(), model.max_model_len, _tokenizer(model))
        self._drafter = Drafter(chosen, target, req_states.max_num_reqs)
        self._params = ParamsReader(target.vocab_size)
        self._states, self._ranks = req_states, get_tp_group()
        self._slots: dict[str, int] = {}  # by request id
        self._step = torch.arange(-chosen.nodes - 1, 0, device=device)  # the most that a step adds, from a text's end
        self._drafts = torch.zeros(req_states.max_num_reqs, chosen.nodes, dtype=torch.int64, device=device)
        # vLLM reads these two. The chances are each node's, given its parent, in the batch's order.
        self.enable_adaptive_verification = spec.enable_adaptive_verification
        self.draft_token_confidence_probs = torch.zeros_like(self._drafts, dtype=torch.float32)

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """There are no graphs."""

    def capture(self) -> None:
        """There are no graphs."""

    def add_request(self, req_index: int, new_req_data: Any = None) -> None:
        """Admit a new or resumed request. vLLM 0.34 passes no data, so there it gets default parameters."""
        if self._ranks.rank_in_group:
            return
        states, request_id = self._states, self._states.index_to_req_id[req_index]
        # A preemption is not announced: the request's slot goes to another, or the request comes back in another.
        self._release(request_id)
        if former := self._drafter.requests.get(req_index):
            self._release(former.admission.request_id)
        prompt_length = int(states.prompt_len.np[req_index])
        max_length = min(int(states.max_seq_len[req_index]), self._drafter.target.max_context)
        embedded = prompt_length if new_req_data and new_req_data.prompt_token_ids is None else 0
        params = self._params.read(new_req_data and new_req_data.sampling_params)
        self._drafter.add(Admission(req_index, request_id, 0, params, prompt_length, max_length, embedded, None))
        self._slots[request_id] = req_index

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        for request_id in sorted(finished_req_ids):
            self._release(request_id)

    def _release(self, request_id: str) -> None:
        if request_id in self._slots:
            self._drafter.release(self._slots.pop(request_id))

    def reset_state(self) -> None:
        """Forget vLLM's warm-up requests."""
        self._restart(self._drafter.target)

    def update_max_model_len(self, max_model_len: int) -> None:
        """Take the context that vLLM has fitted to its memory, which it does before any request."""
        self._restart(replace(self._drafter.target, max_context=max_model_len))

    def _restart(self, target: Target) -> None:
        self._drafter.close()
        self._drafter, self._slots = Drafter(self._drafter.plan, target, self._drafter.slots), {}

    def shutdown(self) -> None:
        self._drafter.close()
        super().shutdown()

    @torch.inference_mode()
    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Any,
        aux_hidden_states: Any,
        num_sampled: Tensor,
        *_: Any,
        dummy_run: bool = False,
        num_speculative_tokens: int | None = None,
        **__: Any,
    ) -> Tensor:
        """Return [B, K] drafts. `num_speculative_tokens` may ask for shorter ones in this step."""
        drafts, chances = (one[: input_batch.num_reqs] for one in (self._drafts, self.draft_token_confidence_probs))
        if dummy_run:
            return drafts
        # Only one rank drafts. If each did, a proposer that draws at random would feed them different tokens.
        if not self._ranks.rank_in_group:
            nodes = drafts.shape[1] if num_speculative_tokens is None else num_speculative_tokens
            with gpu_sync_allowed():
                self._draft(self._catch_up(input_batch, num_sampled), nodes, drafts, chances)
        self._ranks.broadcast(drafts)
        if self.enable_adaptive_verification:
            self._ranks.broadcast(chances)
        return drafts

    def _catch_up(self, batch: Any, num_sampled: Tensor) -> dict[int, Request]:
        """Show the proposers what is new. Returns the request of each row that is past its prompt."""
        history, slots = self._states.all_token_ids.gpu, batch.idx_mapping.long()[:, None]
        lengths = self._states.total_len.gpu[slots].clamp(max=history.shape[1])
        endings = history[slots, (lengths + self._step).clamp(min=0)]
        table = torch.cat([slots, num_sampled[: len(slots), None], lengths, endings], 1)  # read in one transfer
        rows = {}
        for row, (slot, sampled, length, *ending) in enumerate(table.tolist()):
            if sampled and (request := self._drafter.requests.get(slot)):
                seen = len(request.tokens)
                known = len(ending) - (length - seen)
                self._drafter.extend(request, ending[known:] if known >= 0 else history[slot, seen:length].tolist())
                rows[row] = request
        return rows

    def _draft(self, rows: dict[int, Request], nodes: int, drafts: Tensor, chances: Tensor) -> None:
        # vLLM embeds and verifies all K tokens, so -1 cannot pad them. Like its own methods, this repeats the last one.
        table, confidence = np.zeros(drafts.shape, np.int64), np.zeros(drafts.shape, np.float32)
        for (row, request), chain in zip(rows.items(), self._drafter.draft(list(rows.values()), nodes), strict=True):
            table[row] = [node.token for node in chain] + request.tokens[-1:] * (table.shape[1] - len(chain))
            confidence[row, : len(chain)] = [node.chance for node in chain]
        drafts.copy_(torch.from_numpy(table))
        if self.enable_adaptive_verification:
            chances.copy_(torch.from_numpy(confidence))
