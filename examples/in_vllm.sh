#!/usr/bin/env bash
# vLLM, drafting with forerun's proposers. Install both in one environment.    ./in_vllm.sh MODEL [vLLM's flags]
VLLM_NO_USAGE_STATS=1 exec python -m vllm.entrypoints.openai.api_server --host 127.0.0.1 \
    --speculative-config '{"method": "custom_class", "model": "forerun.VllmProposer", "num_speculative_tokens": 4}' \
    --additional-config '{"forerun": {"speculative_config": {"method": ["suffix", "ngram"]}}}' \
    --model "$@"
