"""Start llama.cpp's programs: `llama-results` for logits, and `llama-server` for tokens and chat templates."""

import http.client
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from porter.formats import gguf_files
from porter.running.calling import RunFailed
from porter.support.arrays import Array
from porter.support.errors import WorkerError
from porter.support.text import printable

_RESULTS, _SERVER = "llama-results", "llama-server"
_ON_THE_PROCESSOR = ("-dev", "none", "-fit", "off", "--poll", "0", "--offline")
_COMPLAINT = re.compile(r"(?i)error|failed|GGML_ASSERT|what\(\)")
_LONGEST_COMPLAINT = 240
_LOOPBACK = "127.0.0.1"
_SECONDS_TO_START, _SECONDS_TO_ANSWER = 600, 300


def _environment() -> dict[str, str]:
    """The user's settings for llama.cpp would change what is proven."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    return {"OMP_WAIT_POLICY": "PASSIVE", **kept, "GGML_NO_BACKTRACE": "1"}


def _why_it_ended(program: str, status: int, log: bytes) -> RunFailed:
    if status == -signal.SIGKILL:
        raise WorkerError(f"{program} was killed. It may have run out of memory. Nothing was written.")
    lines = [line for line in log.decode(errors="replace").splitlines() if _COMPLAINT.search(line)]
    # A line starts with a time, a level and the name of a function.
    words = re.sub(r"^[\d.]+ [A-Z] |^\w+: ", "", lines[0]) if lines else f"it ended with the status {status}"
    return RunFailed(printable(re.sub(r"^\w+: (?=error)|\S*/(?=[\w.-]+:\d+: )", "", words))[:_LONGEST_COMPLAINT])


def results(model: Path, prompt: str, arguments: Sequence[str]) -> tuple[Array, Array]:
    """The ids of the prompt's tokens, and the logits at each."""
    with tempfile.TemporaryDirectory(dir=model.parent) as scratch:
        given, written = Path(scratch, "prompt"), Path(scratch, "results.gguf")
        given.write_text(prompt, encoding="utf-8")
        command = [_RESULTS, "-m", str(model), "-bf", str(given), "-o", str(written), *_ON_THE_PROCESSOR, *arguments]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=_environment())
        if done.returncode or not written.is_file():
            raise _why_it_ended(_RESULTS, done.returncode, done.stderr + done.stdout)
        arrays = gguf_files.read(written)
        ids = arrays["tokens"].reshape(-1)
        return ids, arrays["logits"].reshape(len(ids), -1)


@dataclass(frozen=True)
class Server:
    port: int
    key: str

    def _request(self, path: str, body: object = None) -> tuple[int, bytes]:
        # Not through urllib, which would send this to a proxy.
        with closing(http.client.HTTPConnection(_LOOPBACK, self.port, timeout=_SECONDS_TO_ANSWER)) as connection:
            content = None if body is None else json.dumps(body)
            headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
            connection.request("GET" if body is None else "POST", path, content, headers)
            response = connection.getresponse()
            return response.status, response.read()

    def is_ready(self) -> bool:
        with suppress(OSError, http.client.HTTPException):
            return self._request("/props")[0] == http.client.OK
        return False

    def ask(self, path: str, **fields: object) -> Any:
        try:
            status, content = self._request(path, fields)
        except (OSError, http.client.HTTPException) as error:
            raise RunFailed(f"{_SERVER} stopped answering ({error})") from None
        answer = json.loads(content.decode(errors="replace"))
        if status != http.client.OK:
            raise RunFailed(printable(" ".join(str(answer["error"]["message"]).split()))[:_LONGEST_COMPLAINT])
        return answer


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        return int(probe.getsockname()[1])


@contextmanager
def serving(model: Path) -> Iterator[Server]:
    """A server for this file alone. It listens on the loopback address, and answers only to a random key."""
    server = Server(_free_port(), secrets.token_hex(16))
    command = [_SERVER, "-m", str(model.absolute()), "--host", _LOOPBACK, "--port", str(server.port), "--jinja"]
    command += ["-c", "256", "-np", "1", "--no-warmup", "--no-repack", *_ON_THE_PROCESSOR]
    environment = _environment() | {"LLAMA_API_KEY": server.key}
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
        try:
            deadline = time.monotonic() + _SECONDS_TO_START
            while not server.is_ready():
                if (status := process.poll()) is not None:
                    log.seek(0)
                    raise _why_it_ended(_SERVER, status, log.read())
                if time.monotonic() > deadline:
                    raise WorkerError(f"{_SERVER} did not load {model} in {_SECONDS_TO_START} seconds. Check the disk.")
                time.sleep(0.02)
            yield server
        finally:
            process.kill()
            process.wait()
