"""A model's chat template and tokenizer, used so that sampled ids are never tokenised again."""

import json
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

from mtrl_jax.chat.messages import call_arguments, tool_call
from mtrl_jax.chat.tool_formats import FORMATS, ToolFormat, before_any
from mtrl_jax.errors import UserError, describe
from mtrl_jax.io.files import read_json_object
from mtrl_jax.records import Message, ToolSchema

PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role + ':\\n' + message.content + eos_token + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
TOOLS_PREAMBLE = (Path(__file__).parent / "tools_preamble.jinja").read_text()
# Some templates would otherwise insert today's date, and no run would repeat.
FIXED_DATE = "26 Jul 2024"
THINK, END_THINK = "<think>", "</think>"
_MARKUP = re.compile(r"<.+>|\[[/A-Z_]+\]")
"""An added token of this shape has a meaning to the model, whether or not it is flagged special."""

_MARK = f"q{secrets.token_hex(8)}q"
"""Stands in rendered text for what must not be tokenised as it is. No input can guess it."""


class ChatFormat:
    def __init__(
        self, tokenizer: Any, stop_ids: Collection[int] = (), as_in_format_1: bool = False
    ) -> None:
        """`tokenizer` is a fast transformers tokenizer. Its template is completed in place.

        Runs of format 1 were trained with a template of ours where the model had none, and with
        our tool syntax wherever the template's own did not show.
        """
        self.tokenizer = tokenizer
        backend = json.loads(tokenizer.backend_tokenizer.to_str())
        added = backend["added_tokens"]
        special = [token["content"] for token in added if token["special"]]
        for token in added:
            token["special"] |= bool(_MARKUP.fullmatch(token["content"]))
        self._control = {token["content"]: token["id"] for token in added if token["special"]}
        self._special_pattern, self._control_pattern = _any_of(special), _any_of(self._control)
        self._plain = Tokenizer.from_str(json.dumps(backend))
        self._plain.no_padding()
        self._plain.no_truncation()
        self._plain.encode_special_tokens = True
        self._encode_text = lru_cache(256)(self._encode_text_uncached)
        self.token_count = max(self._plain.get_vocab().values()) + 1

        if not tokenizer.chat_template and not as_in_format_1:
            raise UserError(
                f"{tokenizer.name_or_path or 'The model'} has no chat template. Put the one that "
                "it was trained with in its folder, as chat_template.jinja."
            )
        template = tokenizer.get_chat_template(tools=[]) if tokenizer.chat_template else None
        tokenizer.chat_template = template = template or PLAIN_TEMPLATE
        self._template_writes_calls, self._unknown_syntax = True, ""
        tool_format = self._probe_tool_format(template, as_in_format_1)
        self.knows_tools = bool(tool_format) and not template.startswith(TOOLS_PREAMBLE)
        """Whether the template came with tools, rather than got them from us."""
        if not tool_format and not self._unknown_syntax:
            tokenizer.chat_template = TOOLS_PREAMBLE + template
        self.tool_format: ToolFormat = tool_format or FORMATS[0]
        question = {"role": "user", "content": "?"}
        asking = self._render([question], []).rstrip()
        self._starts_thinking = asking.endswith(THINK)
        closing = self._render([question, {"role": "assistant", "content": _MARK}], [], False)
        self._writes_empty_thought = closing.count(END_THINK) > asking.count(END_THINK)
        if not (end := self._special_pattern.search(closing.rpartition(_MARK)[2])):
            raise UserError("The chat template ends a reply with no special token to stop at.")
        self._end_text, self._end_id = end[0], self._control[end[0]]
        self.stop_ids = {self._end_id, tokenizer.eos_token_id, *stop_ids} - {None}

    @classmethod
    def load(cls, folder: Path, as_in_format_1: bool = False) -> "ChatFormat":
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
        return cls(tokenizer, stop_ids, as_in_format_1)

    def encode_prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema],
        sampled: Mapping[int, Sequence[int]] | None = None,
    ) -> list[int]:
        """The ids that ask for the next reply. `sampled` has ids to keep, by message index."""
        if tools and self._unknown_syntax:
            raise UserError(
                f"The chat template of {self.tokenizer.name_or_path or 'the model'} has a syntax "
                f"for tools that is not supported: {self._unknown_syntax!r}. Those of Qwen, "
                "Llama 3 and Granite are."
            )
        # Whether a thought that is empty stays in the history is for the template to say.
        sampled = {i: ids for i, ids in (sampled or {}).items() if not self._thinks_nothing(ids)}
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
        message = self._escape(message, self._special_pattern)
        text = self.tool_format.write(message["content"], message.get("tool_calls", ()))
        if (reasoning := message.get("reasoning_content", "")) or self._lacks_thought(text):
            opening = "" if self._starts_thinking else f"{THINK}\n"
            text = f"{opening}{reasoning}\n{END_THINK}\n\n{text}"
        return [*self._encode(text), self._end_id]

    def start_of_call(self, name: str) -> list[int]:
        """The ids after which a reply can only be a call: of `name`, or of any tool."""
        text = self.tool_format.write("", [tool_call(name or _MARK, {_MARK: 0})]).partition(_MARK)[
            0
        ]
        # The opening quote or brace is left to the model, whose next token may hold it.
        text = text.rstrip('"{ ')
        return self._encode(f"\n{END_THINK}\n\n{text}" if self._starts_thinking else text)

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

    def _lacks_thought(self, text: str) -> bool:
        """Whether the template would put an empty thought before this reply."""
        expected = self._starts_thinking or self._writes_empty_thought
        return expected and END_THINK not in text

    def _thinks_nothing(self, ids: Sequence[int]) -> bool:
        return bool(re.match(rf"\s*{THINK}\s*{END_THINK}", self.decode(ids[:32])))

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
                shown.append(self._for_template(message))
                continue
            content = _gap(index, "reply")
            if index in thinking:
                content = f"{THINK}\n{_gap(index, 'think')}\n{END_THINK}\n\n{content}"
            shown.append({"role": "assistant", "content": content})
        return self._render(shown, self._escape(tools, self._special_pattern))

    def _for_template(self, message: Message) -> Message:
        # Instructions and earlier replies may speak of <think> and mean the token.
        is_foreign = message["role"] in ("user", "tool")
        message = self._escape(
            message, self._control_pattern if is_foreign else self._special_pattern
        )
        if "tool_calls" in message and not self._template_writes_calls:
            content = self.tool_format.write(message["content"], message["tool_calls"])
            return {"role": "assistant", "content": content}
        return _with_parsed_arguments(message)

    def _render(self, messages: Sequence[Message], tools: Any, ask: bool = True) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                list(messages),
                tools=tools or None,
                add_generation_prompt=ask,
                tokenize=False,
                date_string=FIXED_DATE,
                strftime_now=datetime.strptime(FIXED_DATE, "%d %b %Y").strftime,
            )
        except (TemplateError, TypeError) as error:
            raise UserError(f"The model's chat template refuses the messages: {error}") from error

    def _escape(self, value: Any, tokens: re.Pattern[str]) -> Any:
        """Break up `tokens` in users' and tools' text, so that it cannot forge a turn."""
        if isinstance(value, str):
            return tokens.sub(lambda found: found[0][0] + _MARK + found[0][1:], value)
        if isinstance(value, Mapping):
            return {self._escape(k, tokens): self._escape(v, tokens) for k, v in value.items()}
        is_list = isinstance(value, list | tuple)
        return [self._escape(item, tokens) for item in value] if is_list else value

    def _encode(self, rendered: str) -> list[int]:
        ids: list[int] = []
        for index, piece in enumerate(self._control_pattern.split(rendered)):
            ids += [self._control[piece]] if index % 2 else self._encode_text(piece)
        return ids

    def _encode_text_uncached(self, text: str) -> list[int]:
        # JSON can carry half of a surrogate pair, which the tokenizer refuses.
        text = text.replace(_MARK, "").encode(errors="replace").decode()
        # The batch method lets other threads run meanwhile.
        return self._plain.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def _probe_tool_format(self, template: str, only_if_shown: bool) -> ToolFormat | None:
        """The format of the template's calls. None if it knows no tools, or has a strange one."""
        function = {"name": "probe", "description": "probe-description", "parameters": {}}
        tools = [{"type": "function", "function": function}]
        call = tool_call("probe", {"probe_argument": 1}, "probe1234")
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": "probe-result", "tool_call_id": call["id"]}
        messages = [{"role": "user", "content": "?"}, _with_parsed_arguments(reply), result]
        text = ""
        for end in (1, 3):  # some templates refuse a tool's message
            with suppress(UserError):
                text = self._render(messages[:end], tools)
        is_whole = "probe-description" in text and "probe-result" in text
        for candidate in FORMATS:
            if is_whole and candidate.write("", [call]) in text:
                return candidate
        if only_if_shown or "probe" not in text.replace("probe-result", ""):
            return None
        for candidate in FORMATS:
            if is_whole and "probe_argument" not in text and candidate.marker in template:
                self._template_writes_calls = False
                return candidate
        at = max(text.rfind("probe_argument"), 0) or text.index("probe")
        self._unknown_syntax = text[max(at - 60, 0) : at + 60]
        return None


def _any_of(names: Collection[str]) -> re.Pattern[str]:
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _gap(index: int, part: str) -> str:
    return f"{part}{index}{_MARK}{index}{part}"


def _with_parsed_arguments(message: Message) -> Message:
    """Templates serialise arguments themselves, and would quote a string twice."""
    calls = [
        call | {"function": call["function"] | {"arguments": call_arguments(call) or {}}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message
