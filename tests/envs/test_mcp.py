import asyncio
import json
import os
import signal
import sys
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import (
    Puppet,
    background,
    call_text,
    completion,
    free_port,
    http_server,
    is_listening,
    play,
    wait_until,
)

from mtrl_jax import Environment, Task, ToolCall, UserError, check, mcp_tools, train

pytest.importorskip("mcp")
SERVER = Path(__file__).with_name("mcp_server.py")
TASKS = [Task(f"Item {n}.", {"shelf": f"S{n * 7919 % 101}"}, {"item": n}) for n in range(20)]


def use(tools, name, size=1, **arguments):
    env = Environment(TASKS[:1], tools)
    return play(env, Puppet.saying(call_text(name, **arguments), "Done."), size)


def output(tools, name, **arguments):
    return use(tools, name, **arguments)[0].tool_results[0].output


@contextmanager
def over_http(port, env=None):
    with background(SERVER, port, env=env) as process:
        wait_until(lambda: is_listening(port), process)
        yield f"http://127.0.0.1:{port}/mcp"


def test_stdio_tools_answer_and_a_stopped_server_is_an_outage():
    with mcp_tools(f"'{sys.executable}' '{SERVER}'", env={"SHOP": "open"}) as tools:
        assert [(tool.name, tool.is_destructive) for tool in tools] == [
            *[("count_stock", False), ("wipe", True), ("about", True)]
        ]
        assert tools[0].parameters["required"] == ["item"]
        assert {e.tool_results[0].output for e in use(tools, "count_stock", 30, item=3)} == {"1"}
        assert "No such item." in output(tools, "count_stock", item=-1)
        assert output(tools, "count_stock", item="x").startswith("Error")
        pid, rest = output(tools, "about").split(" ", 1)
        assert rest == "open\n[image left out]"

        os.kill(int(pid), signal.SIGKILL)
        (episode,) = use(tools, "count_stock", item=3)
        assert (episode.ending, episode.blame) == ("failed", "outage")
        restarted = int(output(tools, "about").split()[0])
    with pytest.raises(ProcessLookupError):
        os.kill(restarted, 0)
    assert "was closed" in use(tools, "about")[0].error


def test_http_tools_outlast_a_restart():
    with over_http(port := free_port()) as url:
        tools = mcp_tools(url)
        assert {e.tool_results[0].output for e in use(tools, "count_stock", 30, item=3)} == {"1"}
        assert "No such item." in output(tools, "count_stock", item=-1)
    for _ in range(2):
        assert {e.blame for e in use(tools, "count_stock", 4, item=3)} == {"outage"}
    with over_http(port), tools:
        assert output(tools, "count_stock", item=2) == "0"


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_the_policy_reads_all_that_a_server_answers(transport):
    with ExitStack() as stack:
        codes = [-32600, -32602, -32603, -32001, 404]
        if transport == "http":
            tools = mcp_tools(stack.enter_context(over_http(free_port(), {"MORE": "1"})))
        else:
            tools = mcp_tools([sys.executable, SERVER], env={"MORE": "1"})
            codes += [-32000, -32601, -32700]
        stack.enter_context(tools)
        pid = output(tools, "about").split()[0]
        for code in codes:
            assert (
                output(tools, "refuse", code=code) == f'Error: No order in {pid}.\n{{"try": "A1"}}'
            )

        whole = 'Found 1 order.\n{"ids": ["Ä1"]}'
        assert output(tools, "summarise") == whole
        assert output(tools, "summarise", is_error=True) == f"Error: {whole}"
        for value in ("once", ["once", 2, "3"], {"a": "once", "b": 2}, [{"a": "once"}]):
            assert output(tools, "echo", value=value).count("once") == 1
        assert "[]" in output(tools, "echo", value=[])


@contextmanager
def event_stream_server(answer):
    """Streamable HTTP as of 2025-06-18. `answer(arguments)` gives a call's text or status."""
    handshakes = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            reply = {"error": {"code": -32601, "message": "Unknown."}}
            if asked["method"] == "initialize":
                handshakes.append(asked)
                about = {"capabilities": {}, "serverInfo": {"name": "shop", "version": "1"}}
                reply = {"result": about | {"protocolVersion": "2025-06-18"}}
            elif asked["method"] == "tools/list":
                reply = {"result": {"tools": [{"name": "ask", "inputSchema": {"type": "object"}}]}}
            elif asked["method"] == "tools/call":
                text = answer(asked["params"]["arguments"])
                if isinstance(text, int):
                    return self.send_error(text)
                content = [{"type": "text", "text": text}]
                reply = text and {"result": {"content": content, "structuredContent": {"r": text}}}
            self.send_response(200 if "id" in asked else 202)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            if "id" in asked and reply:
                event = json.dumps({"jsonrpc": "2.0", "id": asked["id"]} | reply)
                self.wfile.write(f"data: {event}\n\n".encode())
            return None

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            with mcp_tools(f"http://127.0.0.1:{server.server_port}/mcp") as tools:
                yield tools, handshakes
        finally:
            server.shutdown()


def test_an_async_tool_can_start_and_stop_a_server():
    async def count() -> str:
        with mcp_tools([sys.executable, SERVER]) as tools:
            return await tools[0].run({"item": 3})

    assert output([count], "count") == "1"


def test_a_large_event_is_a_result_and_no_outage():
    with event_stream_server(lambda arguments: "x" * arguments["n"]) as (tools, handshakes):
        assert asyncio.run(tools[0].run({"n": 600_000})) == "x" * 600_000
        assert "Ask for less" in output(tools, "ask", n=1_000_001)
    assert len(handshakes) == 1


@pytest.mark.parametrize(
    ("answer", "cause", "connections"),
    [
        (503, "answered 503", 1),
        (401, "401 Unauthorized. Set api_key_variable", 1),
        (None, "failed", 1),  # the stream ends without a reply
        (404, "answered 404", 2),
        (400, "answered 400", 2),
    ],
)
def test_an_http_failure_is_an_outage_of_that_call(answer, cause, connections):
    with event_stream_server(lambda given: "fine" if given else answer) as (tools, handshakes):
        (episode,) = use(tools, "ask")
        assert episode.blame == "outage" and cause in episode.error
        assert output(tools, "ask", again=True) == "fine"
    assert len(handshakes) == connections


@pytest.mark.parametrize(
    ("status", "advice"),
    [(401, "Set api_key_variable"), (403, "Set api_key_variable"), (404, "ends in /mcp")],
)
def test_a_refused_connection_names_the_status_and_its_fix(status, advice):
    with http_server(lambda *_: (status, {})) as url, pytest.raises(UserError) as refusal:
        mcp_tools(url)
    assert f"answered {status}" in str(refusal.value) and advice in str(refusal.value)
    assert ("/mcp" in str(refusal.value)) == (status == 404)


def test_check_spares_destructive_tools_and_training_runs(quick):
    def oracle(task, rng):
        yield ToolCall("wipe")
        return task.labels

    with mcp_tools([sys.executable, SERVER]) as tools:
        env = Environment(TASKS, tools, policies={"oracle": oracle})
        with http_server(lambda *_: completion(calls=[("wipe", {})])) as url:
            found = check(env, endpoint=url, max_turns=3, max_eval_tasks=4, progress=False)
        assert [finding["code"] for finding in found["findings"]] == ["tool_unchecked"] * 3
        assert not Path("wiped").exists()
        assert output(tools, "wipe") == "wiped" and Path("wiped").exists()

        keys = {"max_steps": 1, "global_batch_size": 2, "group_size": 2, "sampling_max_tokens": 4}
        last = train("tiny", "run", env=env, progress=False, **quick | keys).metrics[-1]
        assert (last["step"], last["rollout/failed_frac"]) == (1, 0)


def test_sigterm_stops_a_busy_server():
    Path("busy.py").write_text(
        "import sys, mtrl_jax as m\n"
        f"tools = m.mcp_tools([sys.executable, {str(SERVER)!r}], env={{'HANG': '1'}})\n"
        "env = m.Environment([m.Task('Item 1.', {'count': 1})], tools)"
    )
    with background("-m", "mtrl_jax", "check", "busy.py:env") as process:
        wait_until(lambda: Path("hung").exists() and Path("hung").read_text(), process)
        process.terminate()
        assert process.wait(60) == 143
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("hung").read_text()), 0)


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        ("", "takes a URL, or a command"),
        ({"command": "python", "args": []}, "takes a URL, or a command"),
        ("ftp://127.0.0.1/mcp", "http:// or https://"),
        ("no-such-program", "No such file"),
        ([sys.executable, "-c", "raise SystemExit('no database')"], "It wrote: no database"),
    ],
)
def test_a_server_that_does_not_start_is_explained(server, cause):
    with pytest.raises(UserError, match=cause):
        mcp_tools(server)


def test_a_key_goes_to_the_server_and_not_into_the_message(monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "a-long-enough-secret")
    sent = []
    with (
        http_server(lambda _, headers: sent.append(headers["Authorization"]) or (401, {})) as url,
        pytest.raises(UserError, match="Cannot connect to the MCP server") as refusal,
    ):
        mcp_tools(f"{url}/mcp?token=hush", api_key_variable="SHOP_KEY")
    assert set(sent) == {"Bearer a-long-enough-secret"} and "hush" not in str(refusal.value)
