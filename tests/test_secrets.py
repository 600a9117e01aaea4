"""What must not leave: keys, passwords, escape codes, and results without a bound."""

import json
from pathlib import Path

import pytest
from helpers import Puppet, call_text, completion, http_server, play

from mtrl_jax import Environment, Task, UserError, judge_reward, record_tools, train
from mtrl_jax.io.display import Display
from mtrl_jax.model import hosts
from mtrl_jax.records import Finding
from mtrl_jax.redaction import hide_secrets
from mtrl_jax.runs.episodes import as_entries, from_entries

URL = "http://bob:hunter2@host/x?api_key=abc123"
TASK = Task("go", {"n": 1})


def has_secret(text):
    return "hunter2" in text or "abc123" in text


@pytest.mark.parametrize("outcome", [ValueError, ConnectionError, str])
def test_a_tools_secrets_reach_no_prompt_episode_or_recording(outcome):
    def fetch():
        if isinstance(result := outcome(f"Client error '404' for url '{URL}'"), Exception):
            raise result
        return result

    puppet = Puppet.saying(call_text("fetch"), "done")
    (episode,) = play(Environment([TASK], record_tools([fetch], "calls.jsonl")), puppet)
    seen = repr(episode) + puppet.chat.decode(episode.samples[-1].prompt_ids)
    assert "host/x" in seen
    assert not has_secret(seen + Path("calls.jsonl").read_text())


def test_data_keeps_its_ordinary_links(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "a-long-enough-key")
    text = "See https://shop/list?page_token=7&key=blue, or mail a@b.org. Is it 1?x=2"
    assert hide_secrets(text, is_data=True) == text
    assert hide_secrets("sent a-long-enough-key", is_data=True) == "sent [hidden]"
    assert (
        hide_secrets("with url: /x?sig=abc123 (refused)") == "with url: /x?sig=[hidden] (refused)"
    )


def test_a_recipes_urls_leave_no_secret_in_the_run(quick):
    with http_server(lambda *_: (500, {})) as url:
        agent = url.replace("://", "://bob:hunter2@") + "/x?api_key=abc123"
        keys = quick | {"max_failed_fraction": 1, "rollout_max_retries": 0, "max_steps": 0}
        train("tiny", "run", progress=False, agent=agent, **keys)
    files = [path for path in Path("run").rglob("*") if path.is_file()]
    assert not any(has_secret(path.read_bytes().decode("latin-1")) for path in files)
    with pytest.raises(UserError, match="Give the URL again"):
        train("tiny", "run", resume=True, progress=False)


@pytest.mark.parametrize(("variable", "sent"), [(None, None), ("OPENAI_API_KEY", "Bearer sk-1")])
def test_a_key_goes_only_where_it_was_meant_for(monkeypatch, variable, sent):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-1")
    received = []

    def judge(_, headers):
        received.append(headers["Authorization"])
        return completion("<grade>5</grade>")

    with http_server(judge) as url:
        options = {"api_key_variable": variable} if variable else {}
        play(Environment([TASK], reward=judge_reward(url, "Good?", **options)), Puppet.saying("hi"))
    assert received == [sent]


def test_hosts_exchange_episodes_as_json(monkeypatch):
    groups = [play(Environment([TASK]), Puppet.saying("hi"), size=2)]
    sent = []
    monkeypatch.setattr(hosts.jax, "process_count", lambda: 2)
    monkeypatch.setattr(
        hosts.multihost_utils, "process_allgather", lambda part: sent.append(part) or part[None]
    )
    (entries,) = hosts.gather(as_entries(groups))
    assert json.loads(sent[-1].tobytes().rstrip(b"\0")) == entries
    assert [e.samples for e in from_entries(entries)[0]] == [e.samples for e in groups[0]]


def test_escape_codes_are_shown_as_text(capsys):
    Display().finding(Finding("warning", "tool_failing", "\x1b]0;title\x07\x1b[2J\x9b"))
    assert r"\x1b]0;title\x07\x1b[2J\x9b" in capsys.readouterr().err


def test_a_result_over_the_limit_is_an_error_that_the_policy_reads():
    def dump():
        return "x" * 5_000_000

    (episode,) = play(Environment([TASK], [dump]), Puppet.saying(call_text("dump"), "done"))
    assert "the limit is 1,000,000" in episode.tool_results[0].output
    assert len(repr(episode)) < 50_000
