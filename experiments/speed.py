"""One training step of workload W, in mtrl_jax and in TRL. Needs the `bench` extra.

python experiments/speed.py [--json] [--continuous-batching]

Each side runs in a process of its own, one after the other. Both ignore the end-of-turn token, so
that every turn has W's length. No side's time includes loading, compiling or saving.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from unittest.mock import patch

import workload as w

# TRL was fastest with glibc keeping freed memory, which mtrl_jax arranges for itself.
TRL_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**34)}


def chat_format():
    from mtrl_jax.chat.format import ChatFormat
    from mtrl_jax.jobs.hub import find_model

    return ChatFormat.load(find_model(w.MODEL)[0])


def time_ours(folder, steps=4):
    from mtrl_jax import Environment, read_episodes, train
    from mtrl_jax.engines.sampler.batcher import Sampler

    system, tasks, result = w.texts(chat_format())

    async def agent(rollout):
        messages = rollout.messages
        for _ in range(w.TURNS):
            messages += [await rollout.chat(messages), {"role": "tool", "content": result}]

    def reward(episode):
        return w.reward([sample.ids for sample in episode.samples])

    recipe = {
        "model_name_or_path": w.MODEL,
        "env": Environment({"train": tasks}, [w.look_up], instructions=system, reward=reward),
        "agent": agent,
        "lora_rank": w.LORA_RANK,
        "global_batch_size": w.TASKS,
        "group_size": w.GROUP_SIZE,
        "sampling_max_tokens": w.REPLY_TOKENS,
        "max_steps": steps,
        "max_epochs": steps,
        "max_steps_off_policy": 0,
        "mlflow_experiment": None,
    }
    started = time.monotonic()
    with patch("mtrl_jax.jobs.models.Sampler", lambda config, _, *rest: Sampler(config, (), *rest)):
        rows = train(recipe, f"{folder}/run").metrics[1:]
    elapsed = time.monotonic() - started
    assert all(row["analysis/batch_valid_ratio"] == 1 for row in rows)
    last = [
        e.samples[-1] for g in read_episodes(f"{folder}/run/episodes/train-000002.jsonl") for e in g
    ]
    assert len({tuple(sample.ids) for sample in last}) == w.TASKS * w.GROUP_SIZE
    assert statistics.median(len(s.prompt_ids) + len(s.ids) for s in last) == w.EPISODE_TOKENS
    # The first step compiles.
    rollout, update, step = (
        statistics.median(row[f"timing_s/{part}"] for row in rows[1:])
        for part in ("rollout", "policy_update", "step")
    )
    return {"rollout_s": rollout, "update_s": update, "load_and_compile_s": elapsed - steps * step}


def time_trl(folder, continuous_batching):
    import torch
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM
    from trl import GRPOConfig, GRPOTrainer

    chat = chat_format()
    system, tasks, result = w.texts(chat)
    seconds, lengths = {}, []

    def look_up() -> str:
        """Look the order up."""
        return result

    def reward(completion_ids, **_):
        lengths.extend(map(len, completion_ids))
        return list(map(w.reward, completion_ids))

    def always_a_call(*_, **__):
        call = {"type": "function", "function": {"name": "look_up", "arguments": {}}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    class Timed(GRPOTrainer):
        def _generate(self, prompts):
            started = time.monotonic()
            generated = super()._generate(prompts)
            seconds["rollout_s"] = time.monotonic() - started
            return generated

    model = AutoModelForCausalLM.from_pretrained(w.MODEL, dtype=torch.bfloat16)
    adapter = LoraConfig(r=w.LORA_RANK, lora_alpha=64, target_modules="all-linear")
    chat.tokenizer.response_template = {"replaced": "by always_a_call"}
    prompts = [
        [{"role": "system", "content": system}, {"role": "user", "content": t}] for t in tasks
    ]
    settings = GRPOConfig(
        folder,
        use_cpu=True,
        bf16=True,
        gradient_checkpointing=False,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=w.TASKS * w.GROUP_SIZE // 2,
        num_generations=w.GROUP_SIZE,
        max_completion_length=w.EPISODE_TOKENS,
        generation_kwargs={"max_new_tokens": w.REPLY_TOKENS, "min_new_tokens": w.REPLY_TOKENS},
        max_tool_calling_iterations=w.TURNS - 1,
        use_transformers_continuous_batching=continuous_batching,
        max_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = Timed(
        get_peft_model(model, adapter, autocast_adapter_dtype=False),
        reward,
        settings,
        Dataset.from_dict({"prompt": prompts}),
        processing_class=chat.tokenizer,
        tools=[look_up],
    )
    with patch("trl.trainer.grpo_trainer.parse_response", always_a_call):
        total = trainer.train().metrics["train_runtime"]
    # TRL leaves out the end-of-turn token of a turn that was cut off: one token less each.
    assert statistics.median(lengths) == w.EPISODE_TOKENS - w.PROMPT_TOKENS - (w.TURNS - 1), lengths
    return seconds | {"update_s": total - seconds["rollout_s"]}


def in_own_process(side):
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1"} | (TRL_ENVIRONMENT if side != "mtrl_jax" else {})
    command = [sys.executable, __file__, "--side", side]
    output = subprocess.run(
        command, stdout=subprocess.PIPE, env=os.environ | quiet, check=True
    ).stdout
    return json.loads(output.splitlines()[-1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--continuous-batching", action="store_true", help="try TRL's as well")
    parser.add_argument(
        "--side", choices=["mtrl_jax", "trl", "trl_continuous"], help="run only this"
    )
    options = parser.parse_args()
    if options.side:
        with tempfile.TemporaryDirectory() as folder:
            is_ours = options.side == "mtrl_jax"
            timed = time_ours(folder) if is_ours else time_trl(folder, options.side != "trl")
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print(
            json.dumps(timed | {"step_s": timed["rollout_s"] + timed["update_s"], "peak_gb": peak})
        )
    else:
        rivals = ["trl", "trl_continuous"][: 1 + options.continuous_batching]
        results = {side: in_own_process(side) for side in ("mtrl_jax", *rivals)}
        fastest = min(results[side]["step_s"] for side in rivals)
        results["speedup_vs_trl"] = fastest / results["mtrl_jax"]["step_s"]
        print(json.dumps(results, indent=None if options.json else 1))
