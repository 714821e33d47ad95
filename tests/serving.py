"""A real server process, on loopback."""

import re
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass

import openai
from prometheus_client.parser import text_string_to_metric_families

KEY = "secret"


@dataclass
class Server:
    process: subprocess.Popen
    url: str

    @property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)

    def fetch(self, route, body=None, key=KEY):
        """The status and the body."""
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        try:
            with urllib.request.urlopen(urllib.request.Request(self.url + route, body, headers), timeout=120) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metrics(self):
        """Each summed over its labels."""
        totals = {}
        for family in text_string_to_metric_families(self.fetch("/metrics")[1]):
            for sample in family.samples:
                name = sample.name.removeprefix("forerun:")
                totals[name] = totals.get(name, 0) + sample.value
        return totals

    def wait_until_running(self, count):
        for _ in range(600):
            metrics = self.metrics()
            if metrics["num_requests_running"] + metrics["num_requests_waiting"] == count:
                return metrics
            time.sleep(0.05)
        raise AssertionError(f"it never had {count} requests")


@contextmanager
def serving(folder, model, *flags, environment=None):
    command = [sys.executable, "-m", "forerun", "serve", "--model", model, "--port", "0", "--api-key", KEY]
    command += ["--served-model-name", "m", "--device", "cpu", "--cache-dir", folder, *flags]
    with (log := folder / "server.log").open("w") as errors:
        process = subprocess.Popen([*map(str, command)], stderr=errors, env=environment)
    try:
        while not (found := re.search(r"http://127.0.0.1:\d+(?=\n)", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        yield Server(process, found[0])
    finally:
        process.kill()
        process.wait()
