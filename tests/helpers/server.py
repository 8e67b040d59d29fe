"""Run `vllm serve` on the loopback address."""

import itertools
import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import openai
import psutil

from tests.helpers.processes import process_group

START_SECONDS = 600
REQUEST_SECONDS = 120
# A server binds its port long after it was found free. So these lie below the ports that the kernel
# hands out meanwhile, and suites that run side by side start at different ones.
PORTS = itertools.count(10_000 + os.getpid() % 101 * 200)


def free_port():
    while True:
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", next(PORTS)))
            return probe.getsockname()[1]


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    log: Path

    @property
    def client(self):
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="none", timeout=REQUEST_SECONDS, max_retries=0
        )

    def get(self, path):
        with urllib.request.urlopen(self.url + path, timeout=30) as response:
            return response.read().decode()

    def post(self, path, **body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=REQUEST_SECONDS) as response:
            return json.load(response)

    def steps(self):
        """The first engine's steps, for each kind that it has had."""
        pattern = r'^vllm:npu_spec_steps_total{engine="0",kind="(\w+)".*} (\S+)$'
        counts = re.findall(pattern, self.get("/metrics"), re.M)
        return {kind: float(count) for kind, count in counts if float(count)}

    def metric(self, name):
        """One value for each set of labels."""
        return [float(v) for v in re.findall(rf"^{name}{{.*}} (\S+)$", self.get("/metrics"), re.M)]

    def suspend_engine(self):
        """So that no request can finish."""
        children = psutil.Process(self.process.pid).children()
        (core,) = (child for child in children if "EngineCore" in "".join(child.cmdline()[:1]))
        core.suspend()

    def wait_until_ready(self):
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                self.get("/health")
                return self
            time.sleep(0.5)
        lines = self.log.read_text().splitlines()
        errors = [line for line in lines if re.search(r"(Error|Exception): ", line)]
        raise AssertionError("\n".join([f"No server; see {self.log}.", *(errors or lines[-30:])]))


@contextmanager
def launch(folder, *arguments, env=None):
    """Does not wait for the server."""
    port = free_port()
    log = folder / f"server-{port}.log"
    command = [Path(sys.executable).with_name("vllm"), "serve", *map(str, arguments)]
    if "--headless" not in arguments:
        command += ["--host", "127.0.0.1", "--port", str(port)]
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"} | (env or {})
    with process_group(command, env, log) as process:
        yield Server(process, f"http://127.0.0.1:{port}", log)


@contextmanager
def serve(folder, *arguments, env=None):
    with launch(folder, *arguments, env=env) as server:
        yield server.wait_until_ready()
