"""One training step of workload W, in mtrl_jax and in TRL. Needs the `bench` extra.

python experiments/speed.py [--json] [--continuous-batching] [--micro-batch N]

Each side runs in a process of its own, one after the other. Both ignore the end-of-turn token, so
that every turn has W's length. No side's time includes loading, compiling or saving.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
import timeit
from unittest.mock import patch

import workload as w
from workload import W, in_own_process, print_result, time_steps

# TRL was fastest with glibc keeping freed memory, which mtrl_jax arranges for itself.
TRL_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**34)}


def matmul_rate(dtype):
    """The most operations a second that a large product reaches."""
    import jax

    from mtrl_jax.model.precision import product

    size = 2048 if jax.default_backend() == "cpu" else 16384
    square = jax.random.normal(jax.random.key(0), (size, size), dtype)
    multiply = jax.jit(lambda x: product("ij,jk->ik", x, x, dtype))
    seconds = min(timeit.repeat(lambda: multiply(square).block_until_ready(), number=1, repeat=20))
    return 2 * size**3 / seconds


def time_trl(folder, dtype, continuous_batching, micro_batch):
    import torch
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM
    from trl import GRPOConfig, GRPOTrainer

    chat = w.chat_format()
    system, tasks, result = W.texts(chat)
    on_gpu, lengths, starts, generated_at = torch.cuda.is_available(), [], [], []
    micro_batch = micro_batch or (W.rollouts if on_gpu else 2)

    def look_up() -> str:
        """Look the order up."""
        return result

    def reward(completion_ids, **_):
        lengths.extend(map(len, completion_ids))
        return list(map(w.reward, completion_ids))

    def always_a_call(*_, **__):
        call = {"type": "function", "function": {"name": "look_up", "arguments": {}}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    def now():
        if on_gpu:
            torch.cuda.synchronize()
        return time.monotonic()

    class Timed(GRPOTrainer):
        def _generate(self, prompts):
            starts.append(now())
            generated = super()._generate(prompts)
            generated_at.append(now())
            return generated

    model = AutoModelForCausalLM.from_pretrained(w.MODEL, dtype=getattr(torch, dtype))
    adapter = LoraConfig(r=w.LORA_RANK, lora_alpha=64, target_modules="all-linear")
    chat.tokenizer.response_template = {"replaced": "by always_a_call"}
    prompts = [
        [{"role": "system", "content": system}, {"role": "user", "content": t}] for t in tasks
    ]
    settings = GRPOConfig(
        folder,
        use_cpu=not on_gpu,
        bf16=dtype == "bfloat16",
        gradient_checkpointing=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=W.rollouts // micro_batch,
        num_generations=W.group_size,
        max_completion_length=W.episode_tokens,
        generation_kwargs={"max_new_tokens": W.reply_tokens, "min_new_tokens": W.reply_tokens},
        max_tool_calling_iterations=W.turns - 1,
        use_transformers_continuous_batching=continuous_batching,
        max_steps=4 if on_gpu else 1,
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
        trainer.train()
    ends = [*starts[1:], now()]
    # TRL leaves out the end-of-turn token of a turn that was cut off: one token less each.
    full = W.episode_tokens - W.prompt_tokens - (W.turns - 1)
    # Its continuous batching ignores min_new_tokens, so it does less work than W asks.
    assert (max if continuous_batching else statistics.median)(lengths) == full, lengths

    def median_between(earlier, later):
        spans = [end - start for start, end in zip(earlier, later, strict=True)]
        return statistics.median(spans[1:] or spans)

    return {
        "rollout_s": median_between(starts, generated_at),
        "update_s": median_between(generated_at, ends),
    } | ({"device_peak_gb": torch.cuda.max_memory_allocated() / 1e9} if on_gpu else {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--continuous-batching", action="store_true", help="try TRL's as well")
    parser.add_argument(
        "--side", choices=["mtrl_jax", "trl", "trl_continuous"], help="run only this"
    )
    parser.add_argument("--dtype", help="default: the fastest here; bfloat16 for TRL run alone")
    parser.add_argument(
        "--micro-batch", type=int, default=0, help="TRL's; default: 2 on a CPU, and all on a GPU"
    )
    options = parser.parse_args()
    if options.side == "mtrl_jax":
        print_result(time_steps(W, steps=4, compute_dtype=options.dtype or "auto"))
    elif options.side:
        with tempfile.TemporaryDirectory() as folder:
            dtype, is_continuous = options.dtype or "bfloat16", options.side != "trl"
            print_result(time_trl(folder, dtype, is_continuous, options.micro_batch))
    else:
        # This process must leave a GPU's memory to the two sides.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        from mtrl_jax.model.runtime import fastest_dtype

        dtype = options.dtype or fastest_dtype()
        shared = "--dtype", dtype, "--micro-batch", str(options.micro_batch)
        ours = in_own_process("--side", "mtrl_jax", *shared)
        rivals = {
            side: in_own_process("--side", side, *shared, **TRL_ENVIRONMENT)
            for side in ["trl", "trl_continuous"][: 1 + options.continuous_batching]
        }
        results = {
            "speedup_vs_trl": min(rival["step_s"] for rival in rivals.values()) / ours["step_s"],
            "dtype": dtype,
            "arithmetic_limit_s": W.operations / matmul_rate(dtype),
            "mtrl_jax": ours,
        }
        print(json.dumps(results | rivals, indent=None if options.json else 1))
