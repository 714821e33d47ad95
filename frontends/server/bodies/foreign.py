"""The request fields of OpenAI, vLLM and llama.cpp that have no feature here. docs/vllm/requests.md lists them."""

from collections.abc import Mapping
from typing import Any

from forerun.frontends.server.bodies.table import Foreign, Unsupported

ONLY_CHAT_TOOLS = "calls are made only for a chat's 'tools'"
_NOT_A_CHAT = "only a chat's reasoning is told apart from its answer"
ONLY_TEXT = "only text is read and written"
_NO_SAMPLER = "that sampler is not implemented"
_NO_BEAMS = "there is no beam search"
_NO_TRANSFER = "caches are not moved between servers"
_WHOLE_TEXT = "a penalty counts every token"
_ONE_FORM = "a grammar holds from the first token"

_PENALTIES = {"repeat_penalty": 1, "repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
_LLAMA_ORDER = {"k": "top_k", "p": "top_p", "m": "min_p", "t": "temperature"}  # each is also named by a letter


def _no_penalty(table: Mapping[str, Any]) -> bool:
    return all(table.get(name) in (None, off) for name, off in _PENALTIES.items())


def _usual_samplers(table: Mapping[str, Any]) -> bool:
    """Whether `samplers` is llama.cpp's default, which its clients send whatever their user has chosen."""
    listed = table["samplers"]
    order = list(_LLAMA_ORDER if isinstance(listed, str) else _LLAMA_ORDER.values())
    return isinstance(listed, str | list) and [name for name in listed if name in order] == order


def _never_called(table: Mapping[str, Any]) -> bool:
    return table.get("tool_choice", table.get("function_call")) == "none"


_OPENAI_UNSUPPORTED = {
    **dict.fromkeys(("tools", "functions"), Unsupported(ONLY_CHAT_TOOLS, ([],), _never_called)),
    **dict.fromkeys(("tool_choice", "function_call"), Unsupported(ONLY_CHAT_TOOLS, ("none", "auto"))),
    "audio": Unsupported(ONLY_TEXT),
    "best_of": Unsupported("completions are not ranked", (1,), lambda table: table["best_of"] == table.get("n")),
    "modalities": Unsupported(ONLY_TEXT, (["text"], [])),
    "moderation": Unsupported("there is no moderation model"),
    "suffix": Unsupported("text is only ever continued", ("",)),
    "web_search_options": Unsupported("the server runs no tools of its own"),
}
_VLLM_UNSUPPORTED = {
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params"), Unsupported(_NO_TRANSFER, ({},))),
    "chat_template": Unsupported("a template is a program, and only the operator's is run"),
    "include_reasoning": Unsupported(_NOT_A_CHAT, (True,)),
    "length_penalty": Unsupported(_NO_BEAMS, (1,)),
    "logprob_token_ids": Unsupported("only the most likely tokens are scored", ([],)),
    "priority": Unsupported("requests are not ranked", (0,)),
    "repetition_detection": Unsupported("repetition never ends a reply", ({},)),
    "return_weight_versions": Unsupported("the weights never change", (False,)),
    "thinking_token_budget": Unsupported(_NOT_A_CHAT, (-1,)),
    "use_beam_search": Unsupported(_NO_BEAMS, (False,)),
    "watermarking": Unsupported("text is never watermarked", (False,)),
}
_LLAMA_UNSUPPORTED = {
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z"), Unsupported(_NO_SAMPLER, (1,))),
    **dict.fromkeys(("mirostat", "mirostat_mode", "dynatemp_range"), Unsupported(_NO_SAMPLER, (0,))),
    **dict.fromkeys(("dry_multiplier", "xtc_probability"), Unsupported(_NO_SAMPLER, (0,))),
    **dict.fromkeys(("grammar_triggers", "preserved_tokens"), Unsupported(_ONE_FORM, ([],))),
    **dict.fromkeys(("n_indent", "t_max_predict_ms"), Unsupported("no such rule ends a reply", (0, -1))),
    "adaptive_target": Unsupported(_NO_SAMPLER, (-1,)),
    "grammar_lazy": Unsupported(_ONE_FORM, (False,)),
    "image_data": Unsupported(ONLY_TEXT, ([],)),
    "lora": Unsupported("no adapters are loaded", ([],)),
    "min_keep": Unsupported("a filter may leave a single token", (0, 1)),
    "n_probs": Unsupported("probabilities come only as 'logprobs'", (0,)),
    "penalize_nl": Unsupported(_WHOLE_TEXT, (True,), _no_penalty),
    "post_sampling_probs": Unsupported("the operator chooses what logprobs measure", (False,)),
    "reasoning_format": Unsupported(_NOT_A_CHAT, ("none", "auto")),
    "repeat_last_n": Unsupported(_WHOLE_TEXT, (-1,), _no_penalty),
    "response_fields": Unsupported("a reply always has all its fields", ([],)),
    "return_tokens": Unsupported("ids come only with 'return_token_ids'", (False,)),
    "samplers": Unsupported("samplers run in one order", ([],), _usual_samplers),
    "top_n_sigma": Unsupported(_NO_SAMPLER, (-1, 0)),
}

_HARMLESS = (
    # Labels, and hints about billing, storage, caching or style.
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "safety_identifier"),
    *("chat_id", "service_tier", "session_id", "store", "verbosity"),
    # Hints about how another server does its work, or reports its progress.
    *("backend_sampling", "cache_prompt", "guided_decoding_backend", "id_slot", "n_cache_reuse", "n_discard", "n_keep"),
    *("return_progress", "slot_id", "speculative.n_max", "speculative.n_min", "speculative.p_min"),
    *("keep_alive", "sse_ping_interval", "timings_per_token", "verbose"),
    # Options of things that are refused when they are asked for.
    *("adaptive_decay", "dry_allowed_length", "dry_base", "dry_penalty_last_n", "dry_sequence_breakers"),
    *("dynatemp_exponent", "media_io_kwargs", "mirostat_eta", "mirostat_tau", "mm_processor_kwargs"),
    *("parallel_tool_calls", "routed_experts_prompt_start", "xtc_threshold"),
    # vLLM does nothing with these on the same routes.
    *("mm_payload", "return_mm_kwargs", "return_token_offsets"),
)

REQUEST = Foreign(
    synonyms={"n_cmpl": "n", "repeat_penalty": "repetition_penalty"}
    | dict.fromkeys(("n_predict", "max_completion_tokens"), "max_tokens"),
    harmless=frozenset(_HARMLESS),
    unsupported=_OPENAI_UNSUPPORTED | _VLLM_UNSUPPORTED | _LLAMA_UNSUPPORTED,
)

# Fields that say what one key of `structured_outputs` does: llama.cpp's, and those of vLLM's older clients.
FORMS = {"grammar": "grammar", "json_schema": "json"}
FORMS |= {f"guided_{form}": form for form in ("json", "regex", "choice", "grammar")}
