"""One training step of workload W, in mtrl_jax and in TRL. Needs the `bench` extra.

python experiments/speed.py [--json] [--continuous-batching] [--micro-batch N] [--against CHECKOUT]

Each side runs in a process of its own, one after the other. Both ignore the end-of-turn token, so
that every turn has W's length. No side's time includes loading, compiling or saving.
"""

import argparse
import json
import os
import statistics
import timeit

import workload as w
from trl_side import TRL_ENVIRONMENT, time_grpo
from workload import W, in_own_process, print_result, time_steps


def matmul_rate(dtype):
    """The most operations a second that a large product reaches."""
    import jax

    from mtrl_jax.model.precision import product

    size = 2048 if jax.default_backend() == "cpu" else 16384
    square = jax.random.normal(jax.random.key(0), (size, size), dtype)
    multiply = jax.jit(lambda x: product("ij,jk->ik", x, x, dtype))
    seconds = min(timeit.repeat(lambda: multiply(square).block_until_ready(), number=1, repeat=20))
    return 2 * size**3 / seconds


def time_trl(dtype, continuous_batching, micro_batch):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    chat, lengths = w.chat_format(), []
    system, tasks, result = W.texts(chat)

    def look_up() -> str:
        """Look the order up."""
        return result

    def reward(completion_ids, **_):
        lengths.extend(map(len, completion_ids))
        return list(map(w.reward, completion_ids))

    def always_a_call(_):
        call = {"type": "function", "function": {"name": "look_up", "arguments": {}}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    model = AutoModelForCausalLM.from_pretrained(w.MODEL, dtype=dtype)
    adapter = LoraConfig(r=w.LORA_RANK, lora_alpha=64, target_modules="all-linear")
    opening = {"role": "system", "content": system}
    timed = time_grpo(
        get_peft_model(model, adapter, autocast_adapter_dtype=False),
        chat.tokenizer,
        [{"prompt": [opening, {"role": "user", "content": task}]} for task in tasks],
        [look_up],
        reward,
        always_a_call,
        W.rollouts,
        micro_batch,
        num_generations=W.group_size,
        max_completion_length=W.episode_tokens,
        generation_kwargs={"max_new_tokens": W.reply_tokens, "min_new_tokens": W.reply_tokens},
        max_tool_calling_iterations=W.turns - 1,
        use_transformers_continuous_batching=continuous_batching,
    )
    # TRL leaves out the end-of-turn token of a turn that was cut off: one token less each.
    full = W.episode_tokens - W.prompt_tokens - (W.turns - 1)
    # Its continuous batching ignores min_new_tokens, so it does less work than W asks.
    assert (max if continuous_batching else statistics.median)(lengths) == full, lengths
    return timed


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
    parser.add_argument("--against", help="a checkout of another commit, to time as well")
    options = parser.parse_args()
    if options.side == "mtrl_jax":
        print_result(time_steps(W, steps=4, compute_dtype=options.dtype or "auto"))
    elif options.side:
        dtype, is_continuous = options.dtype or "bfloat16", options.side != "trl"
        print_result(time_trl(dtype, is_continuous, options.micro_batch))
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
        if options.against:
            checkout = os.path.abspath(options.against)
            results["against"] = in_own_process("--side", "mtrl_jax", *shared, PYTHONPATH=checkout)
        print(json.dumps(results | rivals, indent=None if options.json else 1))
