"""Steps of the `demo` recipe on a real task, beside another checkout's or TRL's.

python experiments/demo_step.py [--against CHECKOUT] [--trl] [KEY=VALUE ...]

Each side runs in a process of its own, one after the other. Times are means from step 4 on, when
the policy has learned the syntax of its calls. TRL takes one step from the adapter that our run
ended with. It plays only `refund`, and needs the `bench` extra.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean

from trl_side import TRL_ENVIRONMENT, time_grpo
from workload import in_own_process, print_result

FIRST_TIMED_STEP = 4
KEYS = {"max_steps": 7, "max_eval_tasks": 1, "max_steps_without_signal": 0}


def time_ours(folder, keys):
    from mtrl_jax import train

    rows = train("demo", folder, **KEYS | keys).metrics[FIRST_TIMED_STEP:]

    def mean(name):
        return fmean(row.get(name, 0) for row in rows)

    return {
        "rollout_s": mean("timing_s/rollout"),
        "update_s": mean("timing_s/policy_update"),
        "whole_step_s": mean("timing_s/step") - mean("timing_s/eval"),
        "tokens_per_pass": mean("rollout/tokens_per_pass"),
        "learner_tokens": mean("training/tokens_computed"),
        "reward": mean("rollout/reward/mean"),
    }


def time_trl(folder):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    from mtrl_jax import load_environment, load_policy
    from mtrl_jax.chat.messages import call_arguments

    policy, env = load_policy(folder, checkpoint="last"), load_environment("refund")
    adapter, recipe, chat = policy.save(f"{folder}-adapter"), policy.recipe, policy.model.chat
    last_step = policy.run.episodes("train", policy.version)
    run_tool, schemas = {tool.name: tool.run for tool in env.tools}, [t.schema for t in env.tools]

    def get_order(order_id: str) -> str:
        """An order's status, and who received it.

        Args:
            order_id: Its id.
        """
        return json.dumps(run_tool["get_order"]({"order_id": order_id}))

    def get_customer(customer_id: str) -> str:
        """A customer's standing.

        Args:
            customer_id: Their id.
        """
        return json.dumps(run_tool["get_customer"]({"customer_id": customer_id}))

    def submit(decision: str):
        """Give your final answer. This ends the task.

        Args:
            decision: One of deny, escalate, refund and wait.
        """

    def parse(ids):
        """A call of `submit` becomes a reply without calls, which ends TRL's episode."""
        message = chat.reader([], schemas).message(ids)
        for call in message.get("tool_calls", ()):
            arguments = call["function"]["arguments"] = call_arguments(call) or {}
            if call["function"]["name"] == submit.__name__:
                return {"role": "assistant", "content": str(arguments.get("decision"))}
        return message

    rewards = []

    def reward(completions, decision, **_):
        pairs = zip(completions, decision, strict=True)
        rewards[:] = [float(messages[-1]["content"] == right) for messages, right in pairs]
        return rewards

    base = AutoModelForCausalLM.from_pretrained(
        policy.model.folder, dtype=policy.model.config.dtype
    )
    del policy
    timed = time_grpo(
        PeftModel.from_pretrained(base, adapter, is_trainable=True, autocast_adapter_dtype=False),
        chat.tokenizer,
        [{"prompt": group[0].turns[0].messages, **group[0].task.labels} for group in last_step],
        [get_order, get_customer, submit],
        reward,
        parse,
        rollouts=recipe.global_batch_size * recipe.group_size,
        num_generations=recipe.group_size,
        max_completion_length=recipe.max_turns * 2 * recipe.sampling_max_tokens,
        generation_kwargs={"max_new_tokens": recipe.sampling_max_tokens},
        max_tool_calling_iterations=recipe.max_turns - 1,
    )
    return timed | {"reward": fmean(rewards)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--against", type=Path, help="a checkout of another commit")
    parser.add_argument("--trl", action="store_true")
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    match options.side:
        case ["mtrl_jax", folder]:
            print_result(time_ours(folder, dict(key.split("=", 1) for key in options.keys)))
        case ["trl", folder]:
            print_result(time_trl(folder))
        case _:
            with tempfile.TemporaryDirectory() as runs:
                ours = in_own_process(*options.keys, "--side", "mtrl_jax", f"{runs}/ours")
                results = {"mtrl_jax": ours}
                if options.against:
                    side = "--side", "mtrl_jax", f"{runs}/other"
                    checkout = str(options.against.absolute())
                    results["against"] = in_own_process(*options.keys, *side, PYTHONPATH=checkout)
                if options.trl:
                    side = "--side", "trl", f"{runs}/ours"
                    results["trl"] = in_own_process(*side, **TRL_ENVIRONMENT)
            print(json.dumps(results, indent=1))
