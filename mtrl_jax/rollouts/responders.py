"""What answers a chat call: our own model, a model behind a URL, or a script."""

import asyncio
import json
import random
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mtrl_jax.algorithms.seeds import derive_seed
from mtrl_jax.chat.endpoint_reply import read_reply
from mtrl_jax.chat.format import ChatFormat
from mtrl_jax.chat.messages import reply_key, tool_call
from mtrl_jax.envs.answers import SUBMIT, format_answer
from mtrl_jax.envs.environment import Script
from mtrl_jax.envs.values import to_json
from mtrl_jax.errors import RunError, UserError, describe
from mtrl_jax.io.http_client import Endpoint, PromptTooLong
from mtrl_jax.records import Message, Sampling, Task, ToolCall, ToolChoice, ToolSchema, Turn
from mtrl_jax.rollouts.prompts import continued_prompt, excerpt, sampled_ids
from mtrl_jax.sampling.protocol import Sampler

MAX_CHARACTERS_PER_TOKEN = 32
"""Tokenising megabytes only to refuse them would hold up every episode."""
LONG_PROMPT_CHARACTERS = 100_000


OnText = Callable[[Mapping[str, str]], None]
"""Receives the settled start of a reply's `reasoning_content` and `content`, on any thread."""


class ContextFull(UserError):
    """The prompt leaves no room for a reply."""


@dataclass(frozen=True)
class ChatCall:
    messages: Sequence[Message]
    tools: Sequence[ToolSchema]
    sampling: Sampling
    seed: int
    """The episode's seed."""
    number: int = 0
    """How many calls the episode made before this one."""
    earlier: Sequence[Turn] = ()
    task: Task = Task("")
    on_text: OnText | None = None
    submits: bool = False
    """Whether the answer is asked for through the `submit` tool."""
    choice: ToolChoice = ToolChoice()
    has_same_tools: bool = False
    """Whether the last of `earlier` was offered `tools` too."""


Responder = Callable[[ChatCall], Awaitable[Turn]]


class ModelResponder:
    """Renders, samples and parses. Every agent's calls to our model come through here."""

    def __init__(self, chat: ChatFormat, sampler: Sampler, window: int) -> None:
        self.chat, self.sampler, self.window = chat, sampler, window
        self.template_kwargs = chat.template_kwargs
        self.usage = Counter(prefill=0, cached=0, sample=0)

    def token_text(self, token: int) -> str:
        return self.chat.tokenizer.decode([token])

    async def __call__(self, call: ChatCall) -> Turn:
        choice = call.choice
        forced = self.chat.start_of_call(choice.name, call.messages) if choice.required else []
        last = call.earlier[-1] if call.earlier else None
        prompt = await self._prompt(call, last) + forced
        if len(prompt) >= self.window:
            raise ContextFull(
                f"The prompt has {len(prompt)} tokens, and max_sequence_length is {self.window}."
            )
        cap = min(call.sampling.max_tokens, self.window - len(prompt))
        ends = self.chat.format.ends if call.tools and not choice.parallel else ()
        reader = self.chat.reader(call.messages, call.tools, [*call.sampling.stop, *ends])

        def watch(ids: Sequence[int]) -> bool:
            if call.on_text:
                call.on_text(reader.settled([*forced, *ids]))
            return reader.meets_stop([*forced, *ids] if forced else ids)

        seed, sampling = derive_seed(call.seed, call.number), replace(call.sampling, max_tokens=cap)
        watcher = watch if call.on_text or reader.stop else None
        try:
            sample = await self.sampler.generate(
                prompt, sampling, seed, watcher, call.seed, call.number
            )
        except Exception as error:  # ours, so that it is not held against the policy
            raise RunError(f"The sampler failed. {describe(error)}") from error
        cached = sample.cached_tokens
        self.usage.update(prefill=len(prompt) - cached, cached=cached, sample=len(sample.ids))
        reply = reader.message(whole := [*forced, *sample.ids])
        if not choice.parallel:
            del reply.get("tool_calls", [])[1:]
        for index, requested in enumerate(reply.get("tool_calls", ())):
            requested["id"] = f"call_{derive_seed(seed, index):x}"
        truncated = sample.ids[-1] not in self.chat.stop_ids and not reader.has_stop(whole)
        counts = [len(prompt), len(sample.ids)]
        sample = replace(sample, prompt_ids=sample.continuing(last.sample if last else None))
        return Turn(call.messages, reply, truncated, sample, counts, forced_ids=forced)

    async def _prompt(self, call: ChatCall, last: Turn | None) -> list[int]:
        """Renders only the ends of a long conversation, where that gives the same ids."""
        if last and call.has_same_tools and (parts := excerpt(call.messages, last)):
            sampled = sampled_ids(parts.before, call.earlier[-2:-1])
            with_reply = sampled | {len(parts.before): last.reply_ids}
            before = await self._encode(parts.before, call.tools, sampled)
            after = await self._encode(parts.after, call.tools, with_reply)
            if prompt := continued_prompt(last, before, after):
                return prompt
        return await self._encode(
            call.messages, call.tools, sampled_ids(call.messages, call.earlier)
        )

    async def _encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema],
        sampled: Mapping[int, Sequence[int]],
    ) -> list[int]:
        characters = len(json.dumps([messages, tools], ensure_ascii=False, default=str))
        if characters > MAX_CHARACTERS_PER_TOKEN * self.window:
            raise ContextFull(f"The prompt is far longer than max_sequence_length ({self.window}).")
        if characters > LONG_PROMPT_CHARACTERS:
            return await asyncio.to_thread(self.chat.encode_prompt, messages, tools, sampled)
        return self.chat.encode_prompt(messages, tools, sampled)


class EndpointResponder:
    """A reference model. Its turns hold no tokens, so they can be scored but not trained on."""

    def __init__(self, endpoint: Endpoint, template_kwargs: Mapping[str, Any]) -> None:
        self.endpoint, self.template_kwargs = endpoint, template_kwargs
        self.usage = Counter(prefill=0, cached=0, sample=0)

    async def __aenter__(self) -> None:
        await self.endpoint.find_model()

    async def __aexit__(self, *_: object) -> None:
        pass

    async def __call__(self, call: ChatCall) -> Turn:
        optional: dict[str, Any] = {"tools": list(call.tools), "stop": list(call.sampling.stop)}
        optional["chat_template_kwargs"] = self.template_kwargs
        if call.choice.required:
            named = {"type": "function", "function": {"name": call.choice.name}}
            optional["tool_choice"] = named if call.choice.name else "required"
        if call.sampling.top_p < 1:
            optional["top_p"] = call.sampling.top_p
        fields = {name: value for name, value in optional.items() if value}
        if call.tools and not call.choice.parallel:
            fields["parallel_tool_calls"] = False
        try:
            completion = await self.endpoint.chat(
                messages=_with_original_replies(call.messages, call.earlier),
                max_tokens=call.sampling.max_tokens,
                temperature=call.sampling.temperature,
                **fields,
            )
        except PromptTooLong as refusal:
            raise ContextFull(str(refusal)) from refusal
        choice, usage = completion["choices"][0], completion.get("usage") or {}
        reply = read_reply(choice["message"])
        given = {name: value for name, value in choice["message"].items() if value}
        original = {"content": ""} | given | {"role": "assistant"}
        counts = [int(usage.get(f"{part}_tokens") or 0) for part in ("prompt", "completion")]
        self.usage.update(prefill=counts[0], sample=counts[1])
        truncated = choice.get("finish_reason") == "length"
        turn = Turn(call.messages, reply, truncated, None, counts if usage else ())
        return turn if original == reply else replace(turn, original=original)


def _with_original_replies(messages: Sequence[Message], earlier: Sequence[Turn]) -> list[Message]:
    """The conversation, with each of the endpoint's replies as the endpoint sent it."""
    turns_by_reply = defaultdict(list)
    for turn in earlier:
        turns_by_reply[reply_key(turn.reply)].append(turn)
    restored = list(messages)
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and (turns := turns_by_reply[reply_key(message)]):
            # Replies that say the same still differ in their reasoning and their calls' ids.
            in_place = [turn for turn in turns if len(turn.messages) == index]
            restored[index] = (in_place or turns)[-1].original or message
    return restored


def scripted_responder(script_for: Callable[[Task], Script]) -> Responder:
    """A script as a policy. It is run again from the start for each call, so it keeps no state."""

    async def reply(call: ChatCall) -> Turn:
        steps = script_for(call.task)(call.task, random.Random(call.seed))
        roles = [message["role"] for message in call.messages]
        heard = [call.messages[i + 1] for i, role in enumerate(roles[:-1]) if role == "assistant"]
        action: Any = steps
        try:
            for result in [None, *map(_parsed, heard)] if isinstance(steps, Generator) else ():
                action = steps.send(result)
        except StopIteration as stop:
            action = stop.value
        if call.submits and isinstance(action, Mapping):
            action = ToolCall(SUBMIT, to_json(action))
        return Turn(call.messages, _as_message(action, f"call_{len(heard)}"))

    return reply


def _parsed(message: Message) -> Any:
    try:
        return json.loads(message["content"]) if message["role"] == "tool" else message["content"]
    except ValueError:
        return message["content"]


def _as_message(action: Any, call_id: str) -> Message:
    if isinstance(action, ToolCall):
        calls = [tool_call(action.name, action.arguments, call_id)]
        return {"role": "assistant", "content": "", "tool_calls": calls}
    text = format_answer(action) if isinstance(action, Mapping) else action
    return {"role": "assistant", "content": "" if text is None else str(text)}
