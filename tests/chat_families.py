"""Each family's real chat template, from the installed TRL, on a tokenizer of bytes."""

import json
from datetime import datetime
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
from helpers import Puppet, byte_tokenizer

from mtrl_jax.chat.format import ChatFormat
from mtrl_jax.chat.messages import call_arguments
from mtrl_jax.rollouts.responders import ModelResponder

# The start of a template's name: its special tokens, with the eos first, and its other added ones.
TOKENS = {
    "gptoss": ("<|return|> <|call|> <|start|> <|end|> <|channel|> <|message|> <|constrain|>", ""),
    "gemma3": ("<eos> <start_of_turn> <end_of_turn>", ""),
    "gemma4": (
        '<eos> <|turn> <turn|> <|channel> <channel|> <|think|> <|"|> <|tool> <tool|> '
        "<|tool_call> <tool_call|> <|tool_response> <tool_response|>",
        "",
    ),
    "llama": ("<|eot_id|> <|start_header_id|> <|end_header_id|> <|eom_id|>", ""),
    "qwen": (
        "<|im_end|> <|im_start|>",
        "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>",
    ),
}
PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "Exact": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "where": {"type": "object"},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["text"]}
TOOLS = [
    {"type": "function", "function": {"name": n, "description": "Does.", "parameters": PARAMETERS}}
    for n in ("find", "note")
]
QUESTION = [{"role": "user", "content": "Where?"}]


def added_tokens(name):
    special, other = next(tokens for start, tokens in TOKENS.items() if name.startswith(start))
    return special.split(), other.split()


def real_tokenizer(name):
    if not (trl := find_spec("trl")):  # which does not import it
        pytest.skip("trl is not installed")
    template = Path(trl.origin).with_name("chat_templates") / f"{name}.jinja"
    tokenizer, (special, other) = byte_tokenizer(template.read_text("utf-8")), added_tokens(name)
    tokenizer.add_special_tokens(
        {"eos_token": special[0], "bos_token": "<bos>", "extra_special_tokens": special}
    )
    tokenizer.add_tokens(other)
    return tokenizer


@cache
def _chat(name):
    return ChatFormat(real_tokenizer(name))


def real_chat(name, **kwargs):
    return _chat(name).with_kwargs(kwargs)


def puppet_of(chat, *replies):
    """Says `replies` in turn, and the last one from then on. Each holds its own stop token."""
    left = list(replies)
    puppet = Puppet(lambda _: chat.tokenizer.encode(left.pop(0) if left[1:] else left[0]))
    puppet.chat, puppet.responder = chat, ModelResponder(chat, puppet, 100_000)
    return puppet


def own_ids(chat, messages, tools):
    """What transformers makes of the conversation, without us."""
    messages = json.loads(json.dumps(messages))
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = call_arguments(call)
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning_content"]  # GPT-OSS's name for it
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime(2024, 7, 26)
        return chat.tokenizer.apply_chat_template(
            messages, tools, add_generation_prompt=True, **chat.template_kwargs
        )["input_ids"]
