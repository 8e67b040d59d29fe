"""Launch lines and requests for servers with several ranks."""

import json

from tests.helpers.engine import DTYPE, NO_LOOKUP
from tests.helpers.routing import WORKER

MAX_LEN = 200


DP = ["--data-parallel-size", 2, "--api-server-count", 1, "--data-parallel-address", "127.0.0.1"]


EP = ["--enable-expert-parallel"]
DRAFTER_ALONE = ["--additional-config", json.dumps(NO_LOOKUP["additional_config"])]


def flags_for(target, spec):
    return [
        *(target.path, "--served-model-name", "tiny", "--dtype", DTYPE, "--worker-cls", WORKER),
        *(["--speculative-config", json.dumps(spec)] if spec else []),
        *("--kv-cache-memory-bytes", "64M", "--cudagraph-capture-sizes", 1, 4, 16),
        *("--max-model-len", MAX_LEN, "--max-num-seqs", 4, "--max-num-batched-tokens", 64),
    ]


def complete(server, prompt, max_tokens, rank=None, **options):
    return server.client.completions.create(
        model="tiny",
        prompt=prompt,
        max_tokens=max_tokens,
        temperature=0,
        extra_body={"ignore_eos": True, "return_token_ids": True},
        extra_headers={} if rank is None else {"X-data-parallel-rank": str(rank)},
        **options,
    )
