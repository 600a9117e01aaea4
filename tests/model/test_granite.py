"""Granite from training to PEFT: a small random model, and the real one if it is downloaded."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import (
    GRANITE,
    QWEN3_LIKE,
    Puppet,
    arguments,
    byte_tokenizer,
    call_text,
    cpu_devices,
    downloaded,
    mtrl,
    play,
)
from random_models import load_in_transformers, logprobs_in_transformers, write_reference_model

from mtrl_jax import Environment, export, load_environment, load_policy
from mtrl_jax.algorithms.sequences import extend_turns
from mtrl_jax.chat.format import ChatFormat
from mtrl_jax.chat.messages import call_arguments
from mtrl_jax.rollouts.responders import ModelResponder
from mtrl_jax.runs.folder import RunFolder


def logprob_gap(torch_model, policy, tokens):
    theirs = logprobs_in_transformers(torch_model, tokens, policy.model.config.token_count)
    return np.abs(policy.logprobs([tokens])[0] - theirs).max()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "rank", "devices"), [("granite4", 4, 2), ("granite3", 0, 1)])
def test_a_small_granite_trains_by_submit_and_exports(tmp_path, name, rank, devices):
    write_reference_model(base := tmp_path / "base", name, vocabulary=264)
    byte_tokenizer(QWEN3_LIKE).save_pretrained(base)
    Path("mine.py").write_text("def reward(episode): return episode.samples[0].ids[0] % 7")
    keys = {"model_name_or_path": base, "lora_rank": rank, "parallelism": "sharded"}
    keys |= {"reward": "mine.py:reward", "learning_rate": 0.1, "warm_start_demonstrations": 1}
    keys |= {"max_steps": 1, "global_batch_size": 2, "sampling_max_tokens": 4, "max_eval_tasks": 1}
    keys |= {"max_sequence_length": 2048, "mlflow_experiment": None, "max_update_kl": 1e-3}
    environment = cpu_devices(devices)
    done = mtrl("train", "demo", "--out", "run", *arguments(keys), env=environment)
    assert done.returncode == 0, done.stderr

    run = RunFolder("run")
    assert run.recipe().answer_format == "tool"
    row = run.metrics()[-1]
    assert 0 < row["training/update_kl"] <= run.recipe().max_update_kl
    assert row["training/update_scale"] < 1 and row["rollout/turns/min"] == 2  # the reminder
    policy = load_policy("run", checkpoint="last", compute_dtype="float32")
    ours = policy, list(range(40))
    exported = export("run", "out")
    trained = load_in_transformers(base, exported) if rank else load_in_transformers(exported)
    assert logprob_gap(trained, *ours) < 1e-3 < logprob_gap(load_in_transformers(base), *ours)


def test_our_ids_for_a_conversation_with_tools_are_the_real_templates():
    puppet, env = Puppet(lambda _: next(replies)), load_environment("refund", answer_format="tool")
    puppet.chat = chat = ChatFormat.load(downloaded(GRANITE))
    puppet.responder = ModelResponder(chat, puppet, 4096)
    task = env.all_tasks[0]
    lookups = [call_text("get_order", order_id=task.id), call_text("get_customer", customer_id="?")]
    texts = ["\n".join(lookups), lookups[0], "It is lost.", call_text("submit", decision="refund")]
    replies = iter(chat.tokenizer.encode(text + chat.tokenizer.eos_token) for text in texts)
    (episode,) = play(Environment([task], env.tools), puppet, answer_format="tool")
    assert chat.knows_tools and episode.score.completed
    assert extend_turns(episode.samples) == [[0, 1, 2, 3]]

    messages = json.loads(json.dumps(episode.turns[-1].messages))
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = call_arguments(call)
    alone = Environment([task], env.tools, answer_schemas={"decision": {"type": "string"}})
    tools = [tool.schema for tool in (*env.tools, alone.submit_tool(task))]
    rendered = chat.tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True)
    assert episode.samples[-1].prompt_ids == rendered["input_ids"]


@pytest.mark.slow
def test_peft_gives_our_logprobs_from_an_adapter_of_the_real_model(tmp_path):
    folder = downloaded(GRANITE)
    keys = {"compute_dtype": "float32", "lora_rank": 4, "micro_batch_tokens": 128}
    policy, rng = load_policy(GRANITE, **keys), np.random.default_rng(0)
    policy = policy.with_weights(
        jax.tree.map(
            lambda own: own + rng.normal(0, 0.002, own.shape).astype(np.float32), policy.trainable
        )
    )
    ours = policy, policy.encode([{"role": "user", "content": "Hi"}])
    adapted = load_in_transformers(folder, policy.save(tmp_path / "adapter"))
    assert logprob_gap(adapted, *ours) < 2e-3
    with adapted.disable_adapter():
        assert logprob_gap(adapted, *ours) > 0.1
