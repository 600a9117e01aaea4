"""Training steps of a fixed shape. W: a long shared prompt, two tasks, groups of 8, three turns."""

import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from dataclasses import dataclass

MODEL = os.environ.get("WORKLOAD_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
LAYERS, WIDTH, LORA_RANK = 30, 576, 32
LAYER_WEIGHTS, HEAD_WEIGHTS, ADAPTER_WEIGHTS = 106.2e6, 28.3e6, 9.8e6
WORDS = ["check", "the", "order", "then", "answer", "if", "it", "is", "late", "or", "lost"]


@dataclass(frozen=True)
class Workload:
    shared_tokens: int = 768
    task_tokens: int = 48
    reply_tokens: int = 32
    result_tokens: int = 24
    turns: int = 3
    tasks: int = 2
    group_size: int = 8

    @property
    def rollouts(self):
        return self.tasks * self.group_size

    @property
    def sampled_tokens(self):
        return self.rollouts * self.turns * self.reply_tokens

    @property
    def prompt_tokens(self):
        return self.shared_tokens + self.task_tokens

    @property
    def episode_tokens(self):
        turn = self.reply_tokens + self.result_tokens
        return self.prompt_tokens + self.turns * turn - self.result_tokens

    @property
    def operations(self):
        """The least arithmetic of a step: each distinct token is sampled once and trained once."""
        depths = [
            *range(self.shared_tokens),
            *[*range(self.shared_tokens, self.prompt_tokens)] * self.tasks,
            *[*range(self.prompt_tokens, self.episode_tokens)] * self.rollouts,
        ]
        # A product costs 2. There are two forward passes, and frozen weights need no gradient.
        dense = (6 * LAYER_WEIGHTS + 8 * ADAPTER_WEIGHTS) * len(depths)
        head = 6 * HEAD_WEIGHTS * self.sampled_tokens
        return dense + head + 16 * LAYERS * WIDTH * sum(depths)

    def environment(self, chat):
        """The environment, and the agent that plays it."""
        from mtrl_jax import Environment

        system, tasks, result = self.texts(chat)

        async def agent(rollout):
            messages = rollout.messages
            for _ in range(self.turns):
                messages += [await rollout.chat(messages), {"role": "tool", "content": result}]

        def judge(episode):
            return reward([sample.ids for sample in episode.samples])

        return Environment({"train": tasks}, [look_up], instructions=system, reward=judge), agent

    def texts(self, chat):
        """The system prompt, tasks and tool result that give these lengths, template included."""
        from mtrl_jax import Environment

        tools = [tool.schema for tool in Environment(["?"], [look_up]).tools]

        def prompt(task, *later):
            opening = [{"role": "system", "content": words(1)}, {"role": "user", "content": task}]
            return chat.encode_prompt([*opening, *later], tools, {2: [100]} if later else {})

        one, other = prompt(words(1)), prompt(words(1, variant=1))
        shared = next(index for index, (a, b) in enumerate(zip(one, other, strict=True)) if a != b)
        tasks = [words(1 + self.task_tokens - (len(one) - shared), n) for n in range(self.tasks)]
        later = {"role": "assistant", "content": ""}, {"role": "tool", "content": words(1)}
        result = len(prompt(words(1), *later)) - len(one) - 1
        return words(1 + self.shared_tokens - shared), tasks, words(1 + self.result_tokens - result)


W = Workload()
LIKE_CUSTOMER_SERVICE = Workload(3350, 50, reply_tokens=60, result_tokens=60, turns=6)


def words(count, variant=0):
    """Text of `count` tokens. Variants differ by the second."""
    stride = 1 + variant // len(WORDS)
    return " ".join(WORDS[(variant + stride * index) % len(WORDS)] for index in range(count))


def look_up() -> str:
    """Look the order up."""
    return "ok"


def reward(token_ids):
    """Differs between any two rollouts, so that none is skipped."""
    return zlib.crc32(repr(token_ids).encode()) / 2**32


def chat_format():
    from mtrl_jax.chat.format import ChatFormat
    from mtrl_jax.model.hub import find_model

    return ChatFormat.load(find_model(MODEL)[0])


def time_steps(work, steps, profile=None, **keys):
    """Medians through `train`, without the first step, which compiles, if there are others.

    With `profile`, one more step is run, and its trace is written to that folder.
    """
    import jax

    from mtrl_jax import read_episodes, train

    env, play = work.environment(chat_format())
    episodes = itertools.count()

    async def agent(rollout):
        # Not `on_step`, which would keep the writing of checkpoints out of the timed steps.
        if next(episodes) == steps * work.rollouts:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0
            jax.profiler.start_trace(profile, profiler_options=options)
        await play(rollout)

    recipe = {
        "model_name_or_path": MODEL,
        "env": env,
        "agent": agent,
        "lora_rank": LORA_RANK,
        "global_batch_size": work.tasks,
        "group_size": work.group_size,
        "sampling_max_tokens": work.reply_tokens,
        "sampling_ignore_eos": True,  # so that every turn has its full length
        "max_turns": work.turns,
        "max_steps": steps + bool(profile),
        "max_epochs": steps + 1,
        "max_steps_off_policy": 0,
        "max_update_kl": 0,  # TRL makes no such forward pass
        "mlflow_experiment": None,
    }
    with tempfile.TemporaryDirectory() as folder:
        started = time.time()
        rows = train(recipe | keys, f"{folder}/run").metrics[1 : steps + 1]
        if profile:
            jax.profiler.stop_trace()
        first_step_ended = os.path.getmtime(f"{folder}/run/episodes/train-000001.jsonl")
        first_step_ended += rows[0]["timing_s/policy_update"]
        groups = read_episodes(f"{folder}/run/episodes/train-{steps:06}.jsonl")
    last = [episode.samples[-1] for group in groups for episode in group]
    assert all(row["analysis/batch_valid_ratio"] == 1 for row in rows)
    assert len({(*sample.prompt_ids, *sample.ids) for sample in last}) == work.rollouts
    # A turn that happens to close with the end-of-turn token needs none added.
    assert all(0 <= work.episode_tokens - len(s.prompt_ids) - len(s.ids) < work.turns for s in last)
    rollout, update, step = (
        statistics.median(row[f"timing_s/{part}"] for row in rows[1:] or rows)
        for part in ("rollout", "policy_update", "step")
    )
    memory = jax.local_devices()[0].memory_stats()
    return {
        "rollout_s": rollout,
        "update_s": update,
        "whole_step_s": step,
        "learner_tokens_a_second": rows[-1]["training/tokens_computed"] / update,
        "load_and_compile_s": first_step_ended - started - step,
        "checkpoint_s": rows[-1]["timing_s/save_checkpoint"],
        "prefill_tokens": rows[-1]["usage/prefill_tokens"],
        "logprob_gap": rows[-1]["training/logprob_gap"],
    } | ({"device_peak_gb": memory["peak_bytes_in_use"] / 1e9} if memory else {})


def print_result(timed):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(json.dumps(timed | {"step_s": timed["rollout_s"] + timed["update_s"], "peak_gb": peak}))


def in_own_process(*arguments, **environment):
    """What the running script gives `print_result` when started with these arguments."""
    environment |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, sys.argv[0], *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | environment, check=True)
    result = json.loads(done.stdout.splitlines()[-1])
    print(*arguments, result, file=sys.stderr)
    return result
