"""Workload W: a long shared prompt, two tasks, groups of eight, three turns, one update."""

import zlib

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED_TOKENS, TASK_TOKENS, REPLY_TOKENS, RESULT_TOKENS = 768, 48, 32, 24
TASKS, GROUP_SIZE, TURNS, LORA_RANK = 2, 8, 3, 32
PROMPT_TOKENS = SHARED_TOKENS + TASK_TOKENS
EPISODE_TOKENS = PROMPT_TOKENS + TURNS * REPLY_TOKENS + (TURNS - 1) * RESULT_TOKENS
WORDS = ["check", "the", "order", "then", "answer", "if", "it", "is", "late", "or", "lost"]


def words(count, start=0):
    """Text of `count` tokens."""
    return " ".join(WORDS[(start + index) % len(WORDS)] for index in range(count))


def look_up() -> str:
    """Look the order up."""
    return "ok"


def texts(chat):
    """The system prompt, tasks and tool result that give W's lengths, template included."""
    from mtrl_jax import Environment

    tools = [tool.schema for tool in Environment(["?"], [look_up]).tools]

    def prompt(system, task, *later):
        opening = [{"role": "system", "content": system}, {"role": "user", "content": task}]
        return chat.encode_prompt([*opening, *later], tools, {2: [100]} if later else {})

    one, other = prompt(words(1), words(1)), prompt(words(1), words(1, start=1))
    shared = next(index for index, (a, b) in enumerate(zip(one, other, strict=True)) if a != b)
    system = words(1 + SHARED_TOKENS - shared)
    tasks = [words(1 + TASK_TOKENS - (len(one) - shared), start) for start in range(TASKS)]
    later = {"role": "assistant", "content": ""}, {"role": "tool", "content": words(1)}
    result_tokens = len(prompt(words(1), words(1), *later)) - len(one) - 1
    return system, tasks, words(1 + RESULT_TOKENS - result_tokens)


def reward(token_ids):
    """Differs between any two rollouts, so that none is skipped."""
    return zlib.crc32(repr(token_ids).encode()) / 2**32
