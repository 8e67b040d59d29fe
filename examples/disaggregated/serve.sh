#!/usr/bin/env bash
# A prefiller, a decoder and vllm-router in front of them, all on this host's loopback address.
#
#   uv run --group router examples/disaggregated/serve.sh [MODEL [FLAGS OF vllm serve...]]
#
# The router listens on PORT, the prefiller on PORT + 1 and the decoder on PORT + 2. The next
# three ports are the router's metrics and the two side channels of NIXL.
set -euo pipefail
cd "$(dirname "$0")/../.."
[ $# -gt 0 ] || set -- examples/smollm2-135m-eagle3
port=${PORT:-8000}
export VLLM_HOST_IP=127.0.0.1 VLLM_NIXL_SIDE_CHANNEL_HOST=127.0.0.1
export UCX_NET_DEVICES=lo UCX_MODULES=^ib

trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT

serve() { # role, number, flags
  VLLM_NIXL_SIDE_CHANNEL_PORT=$((port + 3 + $2)) vllm serve "${@:3}" \
    --host 127.0.0.1 --port $((port + $2)) \
    --kv-transfer-config "{\"kv_connector\": \"NixlConnector\", \"kv_role\": \"$1\"}" &
}
serve kv_producer 1 "$@"
serve kv_consumer 2 "$@"

# It waits for both servers before it listens.
vllm-router --vllm-pd-disaggregation --kv-connector nixl --policy round_robin \
  --prefill "http://127.0.0.1:$((port + 1))" --decode "http://127.0.0.1:$((port + 2))" \
  --host 127.0.0.1 --port "$port" --prometheus-host 127.0.0.1 --prometheus-port $((port + 3)) \
  --worker-startup-check-interval 2 &

wait -n # If one of the three ends, so do the others.
