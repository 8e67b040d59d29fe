"""Under VLLM_USE_MODELSCOPE, with its real client and a stand-in for the hub."""

import hashlib
import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.helpers.engine import DEVICE
from tests.helpers.real_files.sources import FILES

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(DEVICE != "cpu", reason="the device plays no part"),
]

CHILD = """
import json, os, sys

def only_loopback(event, args):
    if event == "socket.getaddrinfo" and args[0] not in ("127.0.0.1", "localhost", None):
        raise SystemExit(f"asked for {args[0]}")

sys.addaudithook(only_loopback)
from vllm import LLM, SamplingParams
from vllm_npu_spec.adapter.connectors.requirements import _fingerprint
from vllm_npu_spec.tools.dry_run.checkpoint import folder_of

for model, head in json.loads(sys.argv[2]):
    found = []
    for place in (sys.argv[1], "org"):
        spec = head and dict(method="eagle3", model=f"{place}/{head}", num_speculative_tokens=2)
        llm = LLM(
            f"{place}/{model}", speculative_config=spec, enforce_eager=True, max_model_len=64,
            max_num_seqs=1, kv_cache_memory_bytes=1 << 24,
        )
        params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
        tokens = llm.generate({"prompt_token_ids": [1, 2, 3]}, params)[0].outputs[0].token_ids
        config = llm.llm_engine.vllm_config
        contents = config.quant_config and config.quant_config.contents
        found.append([list(tokens), contents, _fingerprint(config.model_config, None)])
        llm.llm_engine.engine_core.shutdown()
    assert found[0] == found[1], found
    assert os.path.isfile(folder_of(f"org/{model}") + "/config.json")
    print("SAME")
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        name, _, action = url.path.removeprefix("/api/v1/models/org/").partition("/")
        folder, wanted = FILES / name, parse_qs(url.query).get("FilePath", [""])[0]
        if name and action == "repo" and (folder / wanted).is_file():
            return self.answer(200, (folder / wanted).read_bytes())
        if not name or not folder.is_dir() or action == "repo":
            return self.answer(404, b'{"Code": 404, "Success": false, "Message": "not found"}')
        files = [
            {
                "Path": str(file.relative_to(folder)),
                "Name": file.name,
                "Type": "blob",
                "Size": file.stat().st_size,
                "Sha256": hashlib.sha256(file.read_bytes()).hexdigest(),
            }
            for file in folder.rglob("*")
            if file.is_file()
        ]
        data = {"Files": files, "RevisionMap": {"Branches": [{"Revision": "master"}], "Tags": []}}
        self.answer(200, json.dumps({"Code": 200, "Success": True, "Data": data}).encode())

    do_HEAD = do_GET

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *args):
        pass


def test_a_name_on_the_hub_serves_as_its_folder_does(tmp_path):
    cases = [
        ("transformers-llama", "specforge-llama"),
        ("msmodelslim-rotation", "speculators-llama"),
        ("llmcompressor-dynamic", None),
    ]
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        address = f"http://127.0.0.1:{hub.server_port}"
        Thread(target=hub.serve_forever, daemon=True).start()
        env = os.environ | {
            "VLLM_USE_MODELSCOPE": "true",
            "MODELSCOPE_ENDPOINT": address,
            "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",
            "HF_ENDPOINT": address,  # which has none of its files
            "HF_HUB_OFFLINE": "0",
            **dict.fromkeys(("MODELSCOPE_CACHE", "MODELSCOPE_HOME", "HF_HOME"), str(tmp_path)),
        }
        command = [sys.executable, "-c", CHILD, FILES, json.dumps(cases)]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        hub.shutdown()
    assert done.stdout.count("SAME") == len(cases), done.stderr[-6000:]
