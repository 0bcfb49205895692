"""Checks each case's label with llama.cpp and transformers alone: `python truth.py [NAME ...]`.

A right case's unquantized file must agree with its source, and its final file must run. A wrong case's must differ,
while the same conversion without the fault agrees.
"""

import contextlib
import http.client
import json
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import files
import gguf
import numpy as np
import tokenizers
import torch
import transformers
from cases import CASES, MODEL

TEXTS = [
    *files.corpus(40, seed=2),
    " leading space", "trailing  ", "\n\n\tTabs\n", "1234567 89", "HE'S here, isn't he?", "🙂 ∑ ไทย", "a   b  \n c",
]  # fmt: skip
SCRAPS = [*" ".join(files.LINES).split(), " ", " ", "  ", "    ", "\n", "\n\n", "\t", "000", "2024", "...", "'s"]
TEXTS += ["".join(random.Random(seed).choices(SCRAPS + [" "] * 60, k=25)) for seed in range(60)]
USER = {"role": "user", "content": "When does the ferry leave?"}
CHATS = [
    [USER],
    [{"role": "system", "content": "Be brief."}, USER],
    [USER, {"role": "assistant", "content": "At 9."}, {"role": "user", "content": "  And back?\n"}],
]
# (context, tokens). LongRoPE's factors follow the context in llama.cpp and the input's length in transformers.
RUNS = [(256, 100), (2048, 1500)]


class Reference:
    def __init__(self):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            files.SOURCE, dtype=torch.float32, attn_implementation="eager"
        ).eval()
        self.tokenizer = tokenizers.Tokenizer.from_file(str(files.SOURCE / "tokenizer.json"))
        self.chat = transformers.AutoTokenizer.from_pretrained(files.SOURCE)
        self.stops = set(np.ravel(self.model.generation_config.eos_token_id).tolist())
        self.added = [token.content for token in self.tokenizer.get_added_tokens_decoder().values()]
        # llama.cpp takes GELU from a float16 table.
        self.limit = 3e-3 if self.model.config.model_type.startswith(("gemma", "gpt2")) else 4e-4

    def prompt(self, length):
        ids = self.tokenizer.encode("".join(self.added) + " ".join(files.corpus(120, seed=3))).ids
        return self.tokenizer.decode(ids[1:length], skip_special_tokens=False)

    @torch.no_grad()
    def logits(self, ids):
        return self.model(torch.tensor([ids])).logits[0].numpy()


def write_prompt(path, text):
    """Shortens the text to a multiple of four tokens: llama-results sizes its output without room for padding."""
    while True:
        Path("prompt").write_bytes(text.encode())
        ids = files.run("llama-tokenize", "-m", path, "-f", "prompt", "--ids", "--no-escape", "--no-parse-special")
        if len(json.loads(ids)) % 4 == 0:
            return
        text = text[:-2].rstrip()


def in_llama_cpp(path, text, context):
    write_prompt(path, text)
    exact = f"-ctk f32 -ctv f32 -fa off -dev none -fit off -t 1 -c {context} -b {context}".split()
    files.run("llama-results", "-m", path, "-bf", "prompt", "-o", "results.gguf", *exact)
    results = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader("results.gguf").tensors}
    ids = results["tokens"].ravel().tolist()
    return ids, results["logits"].reshape(len(ids), -1)


def error(found, expected):
    return float((np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max())


@contextlib.contextmanager
def server(path):
    """Starts llama-server on a free loopback port, and gives a function that asks it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def ask(route, **body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            connection.request("POST" if body else "GET", route, json.dumps(body) if body else None)
            return json.load(connection.getresponse())

    settings = f"--host 127.0.0.1 --port {port} -c 256 -np 1 -t 1 -dev none -fit off --no-warmup --jinja -v".split()
    with Path("server.log").open("wb") as log:
        process = subprocess.Popen(["llama-server", "-m", path, *settings], stdout=log, stderr=log)
    try:
        for _ in range(600):
            with contextlib.suppress(ConnectionError):
                if ask("/health").get("status") == "ok":
                    break
            if process.poll() is not None:
                raise RuntimeError(Path("server.log").read_text(errors="replace")[-600:])
            time.sleep(0.05)
        yield ask
    finally:
        process.kill()
        process.wait()


def text_differences(path, reference):
    found = {}
    with server(path) as ask:
        texts = TEXTS + [f"one{word}two {word} three" for word in reference.added]
        tokens = [ask("/tokenize", content=text, add_special=True)["tokens"] for text in texts]
        found["tokens"] = sum(
            ids != reference.tokenizer.encode(text).ids for text, ids in zip(texts, tokens, strict=False)
        )
        found["AutoTokenizer"] = sum(
            ids != reference.chat.encode(text) for text, ids in zip(texts, tokens, strict=False)
        )
        for chat in CHATS if reference.chat.chat_template else []:
            expected = reference.chat.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
            prompt = ask("/apply-template", messages=chat)["prompt"]
            # The server takes off a leading BOS, which its tokenizer puts back.
            if expected not in (prompt, (reference.chat.bos_token or "") + prompt):
                found["template"] = found.get("template", 0) + 1
    log = Path("server.log").read_text(errors="replace")
    ends = {int(number) for number in re.findall(r"EOG token\s+= (\d+)", log)}
    assert ends, "the server's log names no token that ends generation"
    found["stops"] = len(reference.stops - ends)
    return {what: count for what, count in found.items() if count}


def with_reachable_controls(draft):
    """llama-results does not parse control tokens, but it does parse user-defined ones."""
    control, user = int(gguf.TokenType.CONTROL), int(gguf.TokenType.USER_DEFINED)
    types = [user if kind == control else kind for kind in draft.keys["tokenizer.ggml.token_type"]]
    return files.Draft(draft.architecture, draft.keys | {"tokenizer.ggml.token_type": types}, draft.tensors)


def differences(draft, reference):
    """What differs between the unquantized file and the source, and the error of each run."""
    path = "plain.gguf"
    draft.write(path)
    found, errors = text_differences(path, reference), []
    with_reachable_controls(draft).write(path)
    longest = reference.model.config.max_position_embeddings
    for context, length in RUNS:
        ids, logits = in_llama_cpp(path, reference.prompt(min(length, longest - 100)), min(context, longest))
        errors.append(error(logits, reference.logits(ids)))
        if not errors[-1] <= reference.limit:
            found[f"logits at {length}"] = errors[-1]
    return found, errors


def damage(case, draft, reference):
    """For a fault made after quantization: the final file's error against the same file undamaged."""
    files.store(draft, "sound.gguf", case.storage)
    text = reference.prompt(200)
    _, expected = in_llama_cpp("sound.gguf", text, 256)
    try:
        return error(in_llama_cpp(MODEL, text, 256)[1], expected)
    except RuntimeError:
        return np.inf


def check(case):
    """Whether the label holds, and the evidence."""
    case.build()
    draft = case.draft()
    reference = Reference()
    if not case.is_right and (case.edit or case.finish):
        found, _ = differences(draft, reference)
        if found:
            return False, f"differs even without the fault: {found}"
        if case.finish:
            size = damage(case, draft, reference)
            return not size <= 5 * reference.limit, f"damage {size:.1e}"
    if case.edit:
        case.edit(draft)
    found, errors = differences(draft, reference)
    evidence = f"short {errors[0]:.1e}, long {errors[1]:.1e} {[what for what in found if 'logits' not in what] or ''}"
    ids, logits = in_llama_cpp(case.target, reference.prompt(100), 256)
    shipped = error(logits, reference.logits(ids))
    evidence += f" final file {shipped:.1e}"
    if not np.isfinite(shipped):
        return False, evidence
    if case.is_right:
        return not found, evidence
    if case.kinds == ("tokenizer",):
        return bool(found) and max(errors) <= reference.limit, evidence
    return max(errors) > 3 * reference.limit, evidence


def main(names):
    torch.set_num_threads(1)
    failures = 0
    for case in CASES:
        if names and case.name not in names:
            continue
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            try:
                holds, evidence = check(case)
            except RuntimeError as problem:
                holds, evidence = False, str(problem)
        failures += not holds
        label = "right" if case.is_right else "wrong"
        print(f"{'confirmed' if holds else 'UNCONFIRMED'} {label} {case.name}: {evidence}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
