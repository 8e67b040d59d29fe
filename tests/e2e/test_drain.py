"""What clients get while `--shutdown-timeout` runs."""

import signal
import time

import httpx
import psutil
import pytest

from tests.e2e.engine import DEVICE
from tests.e2e.server import REQUEST_SECONDS, serve


@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "npu-sim", reason="the device plays no part, and the rig is slow")
def test_new_requests_get_a_503_and_an_open_one_ends_at_the_timeout(zoo, tmp_path):
    target = zoo.target()
    with serve(tmp_path, target.path, "--enforce-eager", "--shutdown-timeout", 10) as server:
        children = psutil.Process(server.process.pid).children()
        (core,) = (child for child in children if "EngineCore" in "".join(child.cmdline()[:1]))
        core.suspend()  # so that the request cannot finish
        request = {"model": target.path, "prompt": [1, 2]}
        stream = server.client.completions.create(**request, stream=True)
        server.process.send_signal(signal.SIGINT)
        signalled = time.monotonic()

        with httpx.Client(base_url=server.url, timeout=REQUEST_SECONDS) as client:
            while client.get("/health").status_code == 200:
                time.sleep(0.05)
            late = client.post("/v1/completions", json=request)
            assert late.status_code == client.get("/health").status_code == 503
            assert "shutting down" in late.json()["error"]["message"]
            assert client.get("/metrics").status_code == 200
        assert list(stream)[-1].choices[0].finish_reason == "abort"
        assert time.monotonic() - signalled >= 10
        assert server.process.wait(REQUEST_SECONDS) == 0
    assert "Traceback" not in server.log.read_text()
