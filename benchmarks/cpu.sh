#!/usr/bin/env bash
# Timings of the CPU device: all of them, or those that are named as arguments.
# llama.cpp is timed if TARGET_GGUF and DRAFT_GGUF are set and llama-server is on the PATH.
set -euo pipefail
cd "$(dirname "$0")/.."
export VLLM_NPU_SPEC_DEVICE=cpu
out=${OUT:-build/bench}

small=HuggingFaceTB/SmolLM2-135M-Instruct
large=HuggingFaceTB/SmolLM2-1.7B-Instruct
head=examples/smollm2-135m-eagle3
copying=(--prompts $head/copy_prompts.json --rounds 24)
spec() { echo "{\"method\": \"$1\", \"model\": \"$2\", \"num_speculative_tokens\": 3}"; }
bench() { vllm-npu-spec bench --output "$out/$1" "${@:2}"; }
pair() {
    bench "$1" $large --speculative-config "$(spec draft_model $small)" \
        --prompts $head/eval_prompts.json --rounds 8 --tokens 48 "${@:2}"
}
demo() {
    bench "$1" $small --speculative-config "$(spec eagle3 $head)" \
        --prompts $head/eval_prompts.json --rounds 20 --tokens 96 "${@:2}"
}

llama() (
    export LLAMA_ARG_LOAD_MODE=none  # no mmap
    llama-server -m "$TARGET_GGUF" -t "$(nproc)" -np 1 -c 512 --host 127.0.0.1 --port 18080 \
        "${@:2}" >"$out/$1.log" 2>&1 &
    server=$!
    trap 'kill $server; wait' EXIT
    until curl -sf http://127.0.0.1:18080/health >/dev/null; do kill -0 $server; sleep 1; done
    pair "$1" --ways replay --server "$1=http://127.0.0.1:18080"
)

parts="pair wrong-pair transformers llama.cpp llama.cpp-draft demo copying adaptive eager"
parts+=" wrong-demo sampled scaling host"
mkdir -p "$out"
for part in ${*:-$parts}; do
    case $part in
    pair) pair pair --ways plain replay ;;
    transformers) pair transformers --ways replay --transformers ;;
    llama.cpp)
        [[ ${TARGET_GGUF:-} ]] || { echo "Skipping $part."; continue; }
        llama llama.cpp
        ;;
    llama.cpp-draft)
        [[ ${TARGET_GGUF:-} && ${DRAFT_GGUF:-} ]] || { echo "Skipping $part."; continue; }
        llama llama.cpp-draft -md "$DRAFT_GGUF" --spec-type draft-simple \
            --spec-draft-n-max 3 --spec-draft-p-min 0
        ;;
    demo) demo demo --ways plain replay no-lookup ;;
    copying) demo copying --ways plain replay no-lookup "${copying[@]}" ;;
    adaptive)
        demo adaptive-chat --ways plain replay adaptive --k 7
        demo adaptive-copying --ways plain replay adaptive --k 7 "${copying[@]}"
        ;;
    eager) demo eager ;;
    sampled) demo sampled --ways plain replay --temperature 1 ;;
    wrong-pair) pair wrong-pair --ways plain adaptive --synthetic 1 ;;
    wrong-demo) demo wrong-demo --ways plain adaptive --synthetic 1 ;;
    scaling)
        sized=(--shape smollm2-135m --ways replay --rounds 1)
        bench scaling "${sized[@]}" --batch-sizes 1 10 --contexts 100 1000
        bench long-limit "${sized[@]}" --contexts 100 --engine-args '{"max_model_len": 32768}'
        ;;
    host) bench host --shape tiny --ways replay --rounds 1 --repeats 3 --batch-sizes 1 64 --contexts 100 1000 ;;
    *) echo "There is no part named $part." >&2; exit 2 ;;
    esac
done
