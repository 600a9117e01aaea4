import os
import signal
import sys
from contextlib import contextmanager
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
def over_http(port):
    with background(SERVER, port) as process:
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
