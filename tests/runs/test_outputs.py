"""What a run leaves for its user: traces, episodes, the report, exports and a server."""

import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import httpx
import jax
import numpy as np
import pytest
from helpers import (
    Puppet,
    background,
    call_text,
    free_port,
    is_listening,
    play,
    wait_until,
)

from mtrl_jax import (
    Environment,
    Task,
    UserError,
    export,
    load_environment,
    load_policy,
    read_episodes,
    report,
    serve,
    train,
)
from mtrl_jax.model.reference import reference_logits
from mtrl_jax.runs.episodes import write_episodes
from mtrl_jax.runs.folder import RunFolder
from mtrl_jax.runs.steps import choose_steps
from mtrl_jax.runs.tracking import Tracker

HOSTILE = '</pre><script>alert(1)</script><img src="http://127.0.0.1:9/x">'


def hostile_episodes(count, turns):
    def fetch() -> str:
        return HOSTILE

    env = Environment([Task(HOSTILE, {"a": HOSTILE}, id=HOSTILE)], [fetch], reward=lambda _: 1)
    return play(env, Puppet.saying(call_text("fetch"), HOSTILE), size=count, max_turns=turns)


def test_mlflow_gets_every_trace_and_the_runs_metrics(tiny_run):
    tracker = Tracker(tiny_run.parent / "twenty", "twenty")
    tracker.log_episodes(1, "train", hostile_episodes(20, turns=1))
    assert tracker.close() == ""

    import mlflow

    client = mlflow.MlflowClient(tracker.uri)
    traces = client.search_traces(locations=[client.get_experiment_by_name("twenty").experiment_id])
    assert (len(traces), sum(len(trace.data.spans) for trace in traces)) == (20, 60)
    run = client.get_run(RunFolder(tiny_run).notes()["mlflow_run"])
    assert (run.info.status, run.data.params["group_size"]) == ("FINISHED", "4")
    assert (
        run.data.metrics["val/success_rate"]
        == RunFolder(tiny_run).metrics()[-1]["val/success_rate"]
    )


def test_episodes_round_trip(tmp_path):
    group = hostile_episodes(2, turns=2)
    write_episodes(tmp_path / "e.jsonl", [group, group[:1]])
    assert read_episodes("e.jsonl") == [group, group[:1]]


def test_the_report_is_offline_and_text_stays_text(tiny_run):
    shutil.copytree(tiny_run, "other", ignore=shutil.ignore_patterns("checkpoints"))
    RunFolder("other").write_episodes("val", 20, [hostile_episodes(1, turns=2)])
    RunFolder("other").write_recipe(RunFolder("other").recipe().updated(seed=77))
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed(Path(report("other", tiny_run)["report"]).read_text())
    assert not {"script", "link", "a"} & {name for name, _ in tags}
    assert {dict(values)["src"][:18] for name, values in tags if name == "img"} == {
        "data:image/svg+xml"
    }
    assert texts.count(HOSTILE) == 3  # the task, the tool's result and the reply
    assert {"77", "reward 1.00,\n    failure"} <= set(texts)


def test_the_best_checkpoint_is_kept(quick):
    def early_is_better(episode):
        return (
            Path("run/episodes/train-000001.jsonl").exists()
            != Path("run/episodes/train-000002.jsonl").exists()
        )

    train(
        "tiny",
        "run",
        progress=False,
        scorer=early_is_better,
        **quick | {"max_steps": 4, "val_every": 1},
    )
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["0", "1", "3", "4"]
    assert choose_steps(RunFolder("run"), None)[0] == 1


@pytest.mark.slow
def test_peft_reproduces_our_logits_from_both_exports(tiny_run):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    base = export(tiny_run, "base")
    conversation = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Bye"}]
    Path("talk.jsonl").write_text(json.dumps({"messages": conversation}))
    keys = {
        "lora_rank": 4,
        "warm_start_file": "talk.jsonl",
        "warm_start_epochs": 5,
        "micro_batch_tokens": 64,
    }
    train(
        "tiny",
        "run",
        model_name_or_path=base,
        max_steps=0,
        max_eval_tasks=1,
        mlflow_experiment=None,
        progress=False,
        **keys,
    )

    policy, env = (
        load_policy("run", checkpoint="last", compute_dtype="float32"),
        load_environment("refund"),
    )
    messages, tools = env.opening(env.all_tasks[0]), [tool.schema for tool in env.tools]
    tokens = policy.model.chat.encode_prompt(messages, tools)
    ours = jax.jit(reference_logits, static_argnums=0)(
        policy.model.config, policy.weights, np.array(tokens)
    )

    def gap(model):
        return np.abs(
            model(torch.tensor([tokens])).logits[0, :, : ours.shape[1]].detach().numpy() - ours
        ).max()

    adapter, merged = export("run", "adapter"), export("run", "merged", merge=True)
    assert (
        gap(peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter))
        < 1e-3
    )
    assert gap(AutoModelForCausalLM.from_pretrained(merged)) < 1e-3
    assert gap(AutoModelForCausalLM.from_pretrained(base)) > 0.1
    exported = AutoModelForCausalLM.from_pretrained(base)
    assert exported.config.vocab_size == policy.model.chat.token_count < 1024
    defaults = exported.generation_config
    assert (defaults.do_sample, defaults.top_k, defaults.repetition_penalty) == (True, 0, 1)
    assert (
        AutoTokenizer.from_pretrained(merged).apply_chat_template(
            messages, tools, add_generation_prompt=True
        )["input_ids"]
        == tokens
    )
    with pytest.raises(UserError, match="not an empty folder"):
        export("run", "merged")


def test_serving_a_run(tiny_run):
    with pytest.raises(UserError, match="MTRL_API_KEY"):
        serve(run=tiny_run, host="0.0.0.0")
    port, env = free_port(), load_environment("refund")
    task = env.split()["val"][0]
    body = {
        "messages": env.opening(task),
        "tools": [tool.schema for tool in env.tools],
        "temperature": 0,
    }
    command = "-m", "mtrl_jax", "serve", "--run", tiny_run, "--port", port
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=200, trust_env=False)
    with background(*command, env={"MTRL_API_KEY": "sesame"}) as process, client:
        wait_until(lambda: is_listening(port), process)
        assert client.get("/health").status_code == 200
        assert client.post("/v1/chat/completions", json=body).status_code == 401
        client.headers["Authorization"] = "Bearer sesame"
        assert client.get("/v1/models").json()["data"][0]["id"] == "tiny"
        (call,) = client.post("/v1/chat/completions", json=body).json()["choices"][0]["message"][
            "tool_calls"
        ]
        assert json.loads(call["function"]["arguments"]) == {"order_id": task.id}
        several = body | {"n": 3, "logprobs": True, "temperature": 2e-38}
        choices = client.post("/v1/chat/completions", json=several).json()["choices"]
        assert [choice["message"]["tool_calls"][0]["function"] for choice in choices] == [
            call["function"]
        ] * 3
        assert -0.1 < choices[2]["logprobs"]["content"][0]["logprob"] <= 0
        huge = [{"type": "function", "function": {"name": "t", "description": "a" * 3_900_000}}]
        assert "far longer" in client.post("/v1/chat/completions", json=body | {"tools": huge}).text
        too_long = {"messages": [{"role": "user", "content": "1" * 20_000}]}
        assert (
            "max_sequence_length"
            in client.post("/v1/chat/completions", json=too_long).json()["Message"]
        )
    assert "sesame" not in process.log.read_text()
