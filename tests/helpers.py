"""Stand-ins for the slow parts, and ways to run the product as a user does."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jax
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mtrl_jax.chat.format import ChatFormat
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.errors import UserError
from mtrl_jax.model.hub import find_model
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Sample
from mtrl_jax.rollouts.collector import Collector
from mtrl_jax.rollouts.responders import ModelResponder
from mtrl_jax.serving.agents import find_agent
from mtrl_jax.training.scratch import TEMPLATE

ROOT = Path(__file__).parents[1]
GRANITE = "ibm-granite/granite-4.0-350m"
QWEN3_LIKE = """{{ (tools or '') | tojson }}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}
{%- set answered = messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}
{{- m.content.split('</think>')[-1].lstrip() if answered else m.content }}
{%- for c in m.tool_calls or [] %}
{{- '<tool_call>\\n{"name": "' + c.function.name + '", "arguments": ' }}
{{- c.function.arguments | tojson + '}\\n</tool_call>' }}{% endfor %}
{{- '<|im_end|>\\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


def downloaded(hub_name):
    """A real model's folder. Tests download nothing."""
    try:
        return find_model(hub_name)[0]
    except UserError:
        pytest.skip(f"{hub_name} has not been downloaded")


def byte_tokenizer(template=TEMPLATE):
    """One token per byte, and one merge: "ab". As in SmolLM2, pad is the end of turn."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|python_tag|>"])
    ends = {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **ends)


class Puppet:
    """A sampler that says what `speak(prompt's text)` returns: text, or ids."""

    def __init__(self, speak, template=TEMPLATE, window=100_000, delay=0.0):
        self.chat = ChatFormat(byte_tokenizer(template), as_in_format_1=template is None)
        self.speak, self.delay, self.version, self.asked = speak, delay, 0, []
        self.responder = ModelResponder(self.chat, self, window)

    @classmethod
    def saying(cls, *replies, **options):
        def speak(prompt):
            return replies[min(prompt.count("<|im_start|>assistant"), len(replies)) - 1]

        return cls(speak, **options)

    async def generate(self, prompt_ids, sampling, seed, watch, episode, turn):
        self.asked[:] = [sampling]
        ids, version = self.speak(self.chat.decode(prompt_ids)), self.version
        if isinstance(ids, str):
            ids = self.chat.tokenizer.encode(ids + "<|im_end|>")
        for length in range(1, min(len(ids), sampling.max_tokens) + 1):
            if self.delay:
                await asyncio.sleep(self.delay)
            if watch and watch(ids[:length]):
                break
        return Sample(prompt_ids, ids[:length], [-1.0] * length, version)


def call_text(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def collector_for(env, puppet, **keys):
    defaults = {"val_fraction": 0, "test_fraction": 0, "rollout_max_retries": 0}
    recipe = Recipe().updated(env=env, **defaults | keys)
    mixture = Mixture.of_prompts(recipe)
    return Collector(recipe, mixture, puppet.responder, find_agent(recipe, mixture))


def play_all(collector, size=1):
    runner = collector.runner
    tasks = sorted(runner.mixture.tasks("all"), key=lambda task: task.prompt)
    return [e for group in collector.play(tasks, size, runner.settings.sampling) for e in group]


def play(env, puppet, size=1, **keys):
    with collector_for(env, puppet, **keys) as collector:
        return play_all(collector, size)


def arguments(keys):
    return [f"{key}={'null' if value is None else value}" for key, value in keys.items()]


def mtrl(*words, env=None):
    command = [sys.executable, "-m", "mtrl_jax", *map(str, words)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=400, env=os.environ | (env or {})
    )


@contextmanager
def background(*words, env=None):
    """A Python process whose output goes to `process.log`."""
    log = Path(f"process-{time.monotonic_ns()}.log").absolute()
    with log.open("w") as file:
        command = [sys.executable, *map(str, words)]
        process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | (env or {}))
    process.log = log
    try:
        yield process
    finally:
        process.kill()
        process.wait()


only_on_a_cpu = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="needs a CPU's memory, or its repeatable rounding"
)


def cpu_devices(count):
    """The environment of a process with that many devices, also where the tests run on a GPU."""
    return {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}


def wait_until(condition, process=None, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, process.log.read_text()
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.02)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def http_server(handle, paths=None, on_get=None):
    """Yields a loopback URL. `handle(body, headers)` gives JSON, or (status, JSON)."""
    paths = [] if paths is None else paths

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            paths.append(self.path)
            self.answer(handle(body, self.headers))

        def do_GET(self):
            self.answer(on_get() if on_get else (501, {}))

        def answer(self, reply):
            status, reply = reply if isinstance(reply, tuple) else (200, reply)
            self.send_response(status)
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

        def handle_error(self, request, address):
            if not isinstance(sys.exception(), ConnectionError):
                super().handle_error(request, address)

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def completion(content="", calls=()):
    """What an OpenAI-compatible server answers. `calls` are (name, arguments)."""
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
    calls = [{"id": f"c{n}", "type": "function", "function": f} for n, f in enumerate(functions)]
    message = {"role": "assistant", "content": content, "tool_calls": calls}
    return {
        "choices": [{"message": message}],
        "usage": {"prompt_tokens": 9, "completion_tokens": 4},
    }


def write_sop(folder, rows=None, inputs=("order_id",), outputs=("action",), files=None):
    """A small SOP folder of our own. A `files` entry of None leaves that file out."""
    rows = rows or [
        {"order_id": f"{n:03}", "state": state, "action": {"new": "pack", "paid": "ship"}[state]}
        for n, state in enumerate(["new", "paid", "paid", "new", "paid"] * 4)
    ]
    schema = {"properties": {"order_id": {"type": "string"}}, "required": ["order_id"]}
    lines = [list(rows[0]), *(row.values() for row in rows)]
    contents = {
        "sop.txt": "Look up the order. Pack it if it is new, and ship it if it is paid.",
        "toolspecs.json": [{"toolSpec": {"name": "look_up", "inputSchema": {"json": schema}}}],
        "metadata.json": {"input_columns": list(inputs), "output_columns": list(outputs)},
        "replay.json": {"tools": {"look_up": {"key": ["order_id"], "returns": ["state"]}}},
        "test_set_with_outputs.csv": "".join(
            ",".join(f'"{c}"' for c in line) + "\n" for line in lines
        ),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in (contents | (files or {})).items():
        if content is not None:
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder
