#!/usr/bin/env bash
# vLLM, drafting with forerun's proposers. Install both in one environment.    ./in_vllm.sh MODEL [vLLM's flags]
# It has run on a CPU with vLLM 0.32 and 0.36, and never on a GPU; docs/embedding.md says how.
set -euo pipefail
proposers='{"method": ["suffix", "ngram"]}'
if python -c 'import sys, vllm.version; sys.exit(vllm.version.__version_tuple__ < (0, 34))'; then
    config=(--speculative-config '{"method": "forerun", "num_speculative_tokens": 4, "speculator_options": '"$proposers}")
else
    config=(--speculative-config '{"method": "custom_class", "model": "forerun.VllmProposer", "num_speculative_tokens": 4}')
    config+=(--additional-config '{"forerun": {"speculative_config": '"$proposers}}")
fi
VLLM_NO_USAGE_STATS=1 exec python -m vllm.entrypoints.cli.main serve "$1" --host 127.0.0.1 "${config[@]}" "${@:2}"
