"""What must not leave: keys, passwords, escape codes, and results without a bound."""

import datetime
import json
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import numpy as np
import pytest
from helpers import Puppet, call_text, completion, http_server, play

from mtrl_jax import Environment, Task, UserError, judge_reward, record_tools, train
from mtrl_jax.io.display import Display
from mtrl_jax.model import hosts
from mtrl_jax.records import Finding
from mtrl_jax.redaction import hide_credentials, hide_secrets
from mtrl_jax.runs.episodes import as_entries, from_entries, read_episodes, write_episodes

URL = "http://bob:hunter2@host/x?api_key=abc123"
TASK = Task("go", {"n": 1})


def has_secret(text):
    return "hunter2" in text or "abc123" in text


def stored(episodes):
    write_episodes(Path("episodes.jsonl"), [episodes])
    return Path("episodes.jsonl").read_text(), read_episodes("episodes.jsonl")[0]


@pytest.mark.parametrize("outcome", [ValueError, ConnectionError, str])
def test_a_tools_secrets_reach_no_file_and_its_errors_no_prompt(outcome):
    def fetch():
        if isinstance(result := outcome(f"Client error '404' for url '{URL}'"), Exception):
            raise result
        return result

    puppet = Puppet.saying(call_text("fetch"), "done")
    (episode,) = play(Environment([TASK], record_tools([fetch], "calls.jsonl")), puppet)
    read = repr(episode) + puppet.chat.decode(episode.samples[-1].prompt_ids)
    assert "host/x" in read
    assert (URL in read) == has_secret(read) == (outcome is str)
    text, (again,) = stored([episode])
    assert "host/x" in text and not has_secret(text + Path("calls.jsonl").read_text())
    # Token ids would spell it out.
    assert again.samples == ([] if outcome is str else episode.samples)


@pytest.mark.parametrize(
    "answer", ["ssh://git@example.com/a.git", "https://x.org/?password=swordfish", URL]
)
def test_an_answer_is_scored_as_it_was_given(answer):
    puppet = Puppet.saying(call_text("submit", remote=answer))
    (episode,) = play(Environment([Task("go", {"remote": answer})]), puppet, answer_format="tool")
    assert episode.score.success


def test_text_without_a_credential_is_never_rewritten(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", 'a-long-"enough"-key')
    monkeypatch.setenv("HF_TOKEN_PATH", "/home/me/.cache/token")
    text = (
        "See https://shop/list?page_token=7&key=blue, ssh://git@host/a.git or a@b.org. Is it "
        "1?x=2? Sell the bearer instruments in /home/me/.cache/token. http://host:80 mail me@home"
    )
    assert hide_credentials(text) == text
    assert hide_credentials(json.dumps(['a-long-"enough"-key'])) == '["[hidden]"]'
    for url in ("https://ghp_abc123@github.com", "postgres://bob:hunter2@db", "Bearer xyzabc123"):
        assert not has_secret(hide_credentials(url))
    assert hide_secrets("url: /x?sig=abc123 (refused)") == "url: /x?sig=[hidden] (refused)"


def test_a_tasks_data_is_stored_without_clients_keys_or_large_values():
    class Client:
        def __init__(self):
            self.credential = "abc123"

    rows = iter([1, 2])
    data = {
        "client": Client(),
        "nested": [SimpleNamespace(key="abc123"), {"headers": {"X-Api-Key": "abc123"}}],
        "db_password": "hunter2",
        "rows": rows,
        "table": list(range(200_000)),
        "kept": {"count": np.int64(3), "day": datetime.date(2024, 1, 31), "flags": [True]},
    }
    episodes = play(Environment([Task("go", {"n": 1}, data)]), Puppet.saying("hi"), size=8)
    text, (again, *_) = stored(episodes)
    assert not has_secret(text) and len(text) < 50_000
    assert again.task.data["kept"] == {"count": 3, "day": "2024-01-31", "flags": [True]}
    assert list(rows) == [1, 2]


def test_a_key_in_a_prompt_reaches_no_console_report_or_trace(quick, monkeypatch, capsys):
    monkeypatch.setenv("SHOP_TOKEN", key := "abc123-and-more")
    env = Environment([Task(f"Use {key} for {n}", {"n": n}, id=f"{key}{n}") for n in range(16)])
    keys = quick | {"max_steps": 1, "sampling_max_tokens": 4, "mlflow_experiment": "mtrl"}
    train("tiny", "runs/run", env=env, **keys)
    Display().say(key)
    files = [path for path in Path("runs").rglob("*") if path.is_file()]
    assert [path for path in files if key.encode() in path.read_bytes()] == []
    assert key not in capsys.readouterr().err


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


@pytest.mark.parametrize("secret", ["abc123\"and\\more'", "abc123\nline two\né", "abc123/aws+key="])
def test_a_key_is_hidden_however_it_is_escaped(secret, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", secret)
    monkeypatch.setenv("SORT_KEY", "customer_name")

    def fetch():
        return {"plain": secret, "error": f"{secret!r}", "url": quote(secret, safe="")}

    puppet = Puppet.saying(call_text("fetch"), "by customer_name")
    text, (again,) = stored(play(Environment([TASK], [fetch]), puppet))
    assert not has_secret(text) and again.final_text == "by customer_name"
