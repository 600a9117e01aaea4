"""A model's chat template and tokenizer, used so that sampled ids are never tokenised again."""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

from mtrl_jax.chat.messages import call_arguments, tool_call
from mtrl_jax.chat.tool_formats import FORMATS, ToolFormat, before_any
from mtrl_jax.errors import UserError, describe
from mtrl_jax.files import read_json_object
from mtrl_jax.records import Message, ToolSchema

PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role + ':\\n' + message.content + eos_token + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
TOOLS_PREAMBLE = (Path(__file__).parent / "tools_preamble.jinja").read_text()
# Llama 3.2's template would otherwise insert today's date, and no run would repeat.
FIXED_DATE = "26 Jul 2024"
THINK, END_THINK = "<think>", "</think>"

_MARK = f"q{secrets.token_hex(8)}q"
"""Stands in rendered text for what must not be tokenised as it is. No input can guess it."""


class ChatFormat:
    def __init__(self, tokenizer: Any, stop_ids: Collection[int] = ()) -> None:
        """`tokenizer` is a fast transformers tokenizer. Its template is completed in place."""
        self.tokenizer = tokenizer
        self._plain = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._plain.no_padding()
        self._plain.no_truncation()
        self._plain.encode_special_tokens = True
        added = self._plain.get_added_tokens_decoder()
        self._special = {token.content: index for index, token in added.items() if token.special}
        names = sorted(self._special, key=len, reverse=True)
        self._special_pattern = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")
        self._encode_text = lru_cache(256)(self._encode_text_uncached)
        self.token_count = max(self._plain.get_vocab().values()) + 1

        has_template = bool(tokenizer.chat_template)
        template = tokenizer.get_chat_template(tools=[]) if has_template else PLAIN_TEMPLATE
        tokenizer.chat_template = template
        tool_format = self._probe_tool_format()
        self.knows_tools = bool(tool_format) and not template.startswith(TOOLS_PREAMBLE)
        """Whether the template came with tools, rather than got them from us."""
        if not tool_format:
            tokenizer.chat_template, tool_format = TOOLS_PREAMBLE + template, FORMATS[0]
        self.tool_format: ToolFormat = tool_format
        question = {"role": "user", "content": "?"}
        self._starts_thinking = self._render([question], []).rstrip().endswith(THINK)
        closing = self._render([question, {"role": "assistant", "content": _MARK}], [], False)
        if not (end := self._special_pattern.search(closing.rpartition(_MARK)[2])):
            raise UserError("The chat template ends a reply with no special token to stop at.")
        self._end_text, self._end_id = end[0], self._special[end[0]]
        self.stop_ids = {self._end_id, tokenizer.eos_token_id, *stop_ids} - {None}

    @classmethod
    def load(cls, folder: Path) -> "ChatFormat":
        from transformers import AutoTokenizer

        if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json")):
            raise UserError(f"{folder} has no tokenizer.json.")
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise UserError(f"Cannot load the tokenizer in {folder}: {describe(error)}") from error
        stop_ids: list[Any] = []
        for path in (folder / "config.json", folder / "generation_config.json"):
            listed = read_json_object(path).get("eos_token_id") if path.exists() else None
            stop_ids += listed if isinstance(listed, list) else [listed]
        return cls(tokenizer, stop_ids)

    def encode_prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema],
        sampled: Mapping[int, Sequence[int]] | None = None,
    ) -> list[int]:
        """The ids that ask for the next reply. `sampled` has ids to keep, by message index."""
        sampled = dict(sampled or {})
        # By the ids, not the message: some clients leave reasoning out of the history they send.
        thinking = {index for index, reply in sampled.items() if self._thinks(self.decode(reply))}
        text = self._render_with_gaps(messages, tools, sampled, thinking)
        # Where the template drops earlier reasoning, the reply is encoded anew and so branches.
        if dropped := [index for index in thinking if _gap(index, "think") not in text]:
            sampled = {index: ids for index, ids in sampled.items() if index not in dropped}
            text = self._render_with_gaps(messages, tools, sampled, thinking)
        ids: list[int] = []
        for index, reply in sorted(sampled.items()):
            before, gap, after = text.partition(_gap(index, "reply"))
            if not gap:
                continue
            if index in thinking:
                before = before.partition(_gap(index, "think"))[0]
                before = before if self._starts_thinking else before.rpartition(THINK)[0]
            ids += [*self._encode(before), *reply]
            # A reply that was cut off takes its end of turn from the template.
            text = after.split(self._end_text, 1)[-1] if reply[-1] in self.stop_ids else after
        return ids + self._encode(text)

    def encode_reply(self, message: Message) -> list[int]:
        """The ids of a demonstrated reply, as the model would have sampled them."""
        text = self.tool_format.write(message["content"], message.get("tool_calls", ()))
        if (reasoning := message.get("reasoning_content", "")) or self._starts_thinking:
            opening = "" if self._starts_thinking else f"{THINK}\n"
            text = f"{opening}{reasoning}\n{END_THINK}\n\n{text}"
        return [*self._encode_text(text), self._end_id]

    def decode(self, ids: Sequence[int]) -> str:
        ends_turn = bool(ids) and ids[-1] in self.stop_ids
        return self._plain.decode(list(ids[:-1] if ends_turn else ids), skip_special_tokens=False)

    def parse_reply(self, ids: Sequence[int], has_tools: bool, stop: Sequence[str] = ()) -> Message:
        text = self.decode(ids)
        for marker in stop:
            text = text.partition(marker)[0]
        reasoning, text = self._split_reasoning(text)
        content, calls = self.tool_format.parse(text) if has_tools else (text, [])
        optional = {"reasoning_content": reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": content} | {k: v for k, v in optional.items() if v}

    def settled_content(self, ids: Sequence[int], has_tools: bool, stop: Sequence[str]) -> str:
        """What `parse_reply`'s content will begin with, however the reply goes on."""
        text = before_any(self.decode(ids).rstrip("\ufffd"), stop)  # U+FFFD: half a character
        if THINK.startswith(text.lstrip()):
            return ""
        _, text = self._split_reasoning(text)
        return (self.tool_format.settled(text) if has_tools else text).rstrip()

    def _thinks(self, text: str) -> bool:
        return self._starts_thinking or text.lstrip().startswith(THINK)

    def _split_reasoning(self, text: str) -> tuple[str, str]:
        if not self._thinks(text):
            return "", text
        reasoning, _, rest = text.lstrip().removeprefix(THINK).partition(END_THINK)
        return reasoning.strip(), rest.lstrip()

    def _render_with_gaps(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema],
        gaps: Collection[int],
        thinking: Collection[int],
    ) -> str:
        shown = []
        for index, message in enumerate(messages):
            if index not in gaps:
                shown.append(self._escape(_with_parsed_arguments(message)))
                continue
            content = _gap(index, "reply")
            if index in thinking:
                content = f"{THINK}\n{_gap(index, 'think')}\n{END_THINK}\n\n{content}"
            shown.append({"role": "assistant", "content": content})
        return self._render(shown, self._escape(tools))

    def _render(self, messages: Sequence[Message], tools: Any, ask: bool = True) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                list(messages),
                tools=tools or None,
                add_generation_prompt=ask,
                tokenize=False,
                date_string=FIXED_DATE,
            )
        except (TemplateError, TypeError) as error:
            raise UserError(f"The model's chat template refuses the messages: {error}") from error

    def _escape(self, value: Any) -> Any:
        """Break up special tokens in users' and tools' text, so that it cannot forge a turn."""
        if isinstance(value, str):
            return self._special_pattern.sub(lambda m: m[0][0] + _MARK + m[0][1:], value)
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return list(map(self._escape, value)) if isinstance(value, list | tuple) else value

    def _encode(self, rendered: str) -> list[int]:
        ids: list[int] = []
        for index, piece in enumerate(self._special_pattern.split(rendered)):
            ids += [self._special[piece]] if index % 2 else self._encode_text(piece)
        return ids

    def _encode_text_uncached(self, text: str) -> list[int]:
        # JSON can carry half of a surrogate pair, which the tokenizer refuses.
        text = text.replace(_MARK, "").encode(errors="replace").decode()
        return self._plain.encode(text, add_special_tokens=False).ids

    def _probe_tool_format(self) -> ToolFormat | None:
        """The format of the template's calls, if it shows tools, calls and results at all."""
        function = {"name": "probe", "description": "probe-description", "parameters": {}}
        reply = {"role": "assistant", "content": "", "tool_calls": [tool_call("probe", {"n": 1})]}
        result = {"role": "tool", "content": "probe-result"}
        messages = [{"role": "user", "content": "?"}, _with_parsed_arguments(reply), result]
        try:
            text = self._render(messages, [{"type": "function", "function": function}])
        except UserError:
            return None
        for candidate in FORMATS:
            call = candidate.write("", [tool_call("probe", {"n": 1})])
            if all(part in text for part in ("probe-description", call, "probe-result")):
                return candidate
        return None


def _gap(index: int, part: str) -> str:
    return f"{part}{index}{_MARK}{index}{part}"


def _with_parsed_arguments(message: Message) -> Message:
    """Templates serialise arguments themselves, and would quote a string twice."""
    calls = [
        call | {"function": call["function"] | {"arguments": call_arguments(call) or {}}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message
