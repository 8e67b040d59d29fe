#!/usr/bin/env bash
# Every GPU figure of docs/performance.md, on dummy weights: nothing is downloaded.
# Arguments go to each run. To rehearse without a GPU:
#     VLLM_NPU_SPEC_DEVICE=cpu CONTEXT=16 benchmarks/h100.sh --shape tiny --tokens 8 --repeats 1
set -euo pipefail
export VLLM_NPU_SPEC_DEVICE=${VLLM_NPU_SPEC_DEVICE:-cuda}
out=${OUT:-build/bench}
context=${CONTEXT:-1024}
more=("$@")

bench() {
    vllm-npu-spec bench --shape llama-3.1-8b --dtype bfloat16 --contexts $context \
        --rounds 1 --repeats 3 --output "$out/$1" "${@:2}" "${more[@]}"
}

bench floor --batch-sizes 1 16 64
bench wrong-drafter --synthetic 1 --ways plain adaptive --tokens 512
bench scaling --ways replay --batch-sizes 1 10 --contexts $context $((10 * context))
bench long-limit --ways replay --engine-args '{"max_model_len": 131072}'
bench transformers --ways replay --transformers
