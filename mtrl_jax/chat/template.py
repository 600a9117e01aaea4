"""A model's chat template, and what rendering a few probes tells about it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from mtrl_jax.chat.conversation import with_one_system_message
from mtrl_jax.chat.messages import call_arguments, tool_call
from mtrl_jax.chat.replies.base import ReplyFormat
from mtrl_jax.chat.replies.gemma import Gemma4
from mtrl_jax.chat.replies.harmony import Harmony
from mtrl_jax.chat.replies.json_calls import GraniteList, Hermes, LlamaJson
from mtrl_jax.chat.replies.xml_calls import XmlCalls
from mtrl_jax.chat.schemas import field_names, has_definitions, without_references
from mtrl_jax.chat.template_kwargs import refuse_unread
from mtrl_jax.errors import UserError
from mtrl_jax.records import Message, ToolSchema

JSON_FORMATS: Sequence[ReplyFormat] = (Hermes(), LlamaJson(), GraniteList())
FORMATS = (*JSON_FORMATS, XmlCalls(False), XmlCalls(True), Gemma4(), Harmony())
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role + ':\\n' + message.content + eos_token + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
TOOLS_PREAMBLE = (Path(__file__).parent / "tools_preamble.jinja").read_text()
# Some templates would otherwise insert today's date, and no run would repeat.
FIXED_DATE = "26 Jul 2024"

_FUNCTION = {"name": "probe", "description": "probe-description", "parameters": {}}
_CALL = tool_call("probe", {"probe_argument": True}, "probe1234")
PROBE_TOOLS = [{"type": "function", "function": _FUNCTION}]
PROBE: Sequence[Message] = (
    {"role": "user", "content": "?"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "probe-result", "tool_call_id": _CALL["id"]},
)


class Template:
    def __init__(self, tokenizer: Any, as_in_format_1: bool) -> None:
        """The tokenizer's template is completed in place.

        Runs of format 1 were trained with a template of ours where the model had none, and with
        our tool syntax wherever the template did not show JSON calls of its own.
        """
        self._tokenizer, self._name = tokenizer, tokenizer.name_or_path or "the model"
        if not tokenizer.chat_template and not as_in_format_1:
            raise UserError(
                f"{tokenizer.name_or_path or 'The model'} has no chat template. Put the one that "
                "it was trained with in its folder, as chat_template.jinja."
            )
        source = tokenizer.get_chat_template(tools=[]) if tokenizer.chat_template else None
        tokenizer.chat_template = self.source = source or PLAIN_TEMPLATE
        self.format: ReplyFormat = FORMATS[0]
        self._writes_calls, self._fault = True, ""
        self._joins_system_messages = self._expands_references = False
        self._dropped_names: set[str] = set()
        has_format = self._probe_format(as_in_format_1)
        self.knows_tools = has_format and not self.source.startswith(TOOLS_PREAMBLE)
        """Whether the template came with tools, rather than got them from us."""
        if not has_format and not self._fault:
            tokenizer.chat_template = TOOLS_PREAMBLE + self.source
        self._joins_system_messages = not self._shows_later_system_messages()
        if has_format:
            self._probe_schemas()

    @property
    def markup(self) -> str:
        """Text that holds each tag of the template and of the replies."""
        reply = self.format
        tags = reply.thought_start, reply.thought_end, reply.marker, *reply.ends, *reply.tokens
        return " ".join([self._tokenizer.chat_template, *tags])

    def check_kwargs(self, kwargs: Mapping[str, Any]) -> None:
        refuse_unread(kwargs, self.source, self._tokenizer.SPECIAL_TOKENS_ATTRIBUTES)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema],
        kwargs: Mapping[str, Any],
        ask: bool = True,
    ) -> str:
        if tools and self._fault:
            raise UserError(f"The chat template of {self._name} {self._fault}")
        if self._joins_system_messages:
            messages = with_one_system_message(messages)
        if self._dropped_names and (names := self._dropped_names & field_names(tools)):
            raise UserError(
                f"The chat template of {self._name} drops a tool's argument that is named "
                f"'{min(names)}'. Rename it, or use a later revision of the template."
            )
        if self._expands_references:
            tools = [without_references(tool) if has_definitions(tool) else tool for tool in tools]
        messages, tools = self.format.for_template(messages, tools)
        try:
            return self._tokenizer.apply_chat_template(
                list(map(self._with_calls, messages)),
                tools=tools or None,
                add_generation_prompt=ask,
                tokenize=False,
                chat_template=_with_fixed_date(self._tokenizer.chat_template),
                **{"date_string": FIXED_DATE, **kwargs},
            )
        except (TemplateError, TypeError) as error:
            raise UserError(f"The model's chat template refuses the messages: {error}") from error

    def _with_calls(self, message: Message) -> Message:
        if not (calls := message.get("tool_calls")):
            return message
        if not self._writes_calls:
            return {"role": "assistant", "content": self.format.write(message["content"], calls)}
        # Templates serialise arguments themselves, and would quote a string twice.
        parsed = [
            call | {"function": call["function"] | {"arguments": call_arguments(call) or {}}}
            for call in calls
        ]
        return message | {"tool_calls": parsed}

    def _shows_later_system_messages(self) -> bool:
        roles = ("system", "system", "user", "assistant", "system", "user")
        messages = [{"role": role, "content": f"probe-{n}"} for n, role in enumerate(roles)]
        try:
            text = self.render(messages, [], {})
        except UserError:
            return False
        return all(message["content"] in text for message in messages)

    def _probe_schemas(self) -> None:
        """The first templates of Qwen3-Coder drop definitions, and those of Gemma 4 some names."""
        names = ("type", "description", "properties", "required", "nullable")
        properties = {name: {"type": "string", "description": f"probe:{name}"} for name in names}
        properties["defined"] = {"$ref": "#/$defs/Defined"}
        definitions = {"Defined": {"type": "string", "description": "probe:definition"}}
        parameters = {"type": "object", "properties": properties, "$defs": definitions}
        tool = {"type": "function", "function": _FUNCTION | {"parameters": parameters}}
        text = self.render(PROBE[:1], [tool], {})
        self._expands_references = "probe:definition" not in text
        self._dropped_names = {name for name in names if f"probe:{name}" not in text}

    def _probe_format(self, as_in_format_1: bool) -> bool:
        """False if the template knows no tools, or has a fault that rules them out."""
        text = ""
        for end in (1, 3):  # some templates refuse a tool's message
            with suppress(UserError):
                text = self.render(PROBE[:end], PROBE_TOOLS, {})
        is_whole = "probe-description" in text and "probe-result" in text
        for candidate in JSON_FORMATS if as_in_format_1 else FORMATS:
            if is_whole and (call := candidate.write("", [_CALL])) in text:
                self.format = candidate
                if candidate.stops and call + candidate.stops.after_calls not in text:
                    self._fault = (
                        f"does not follow a call with {candidate.stops.after_calls}, as the model "
                        "expects. Use a later revision of the template."
                    )
                return not self._fault
        if as_in_format_1 or "probe" not in text.replace("probe-result", ""):
            return False
        for candidate in JSON_FORMATS:  # a template may describe its calls, and write none
            if is_whole and "probe_argument" not in text and candidate.marker in self.source:
                self.format, self._writes_calls = candidate, False
                return True
        at = max(text.rfind("probe_argument"), 0) or text.index("probe")
        self._fault = (
            f"has a syntax for tools that is not supported: {text[max(at - 60, 0) : at + 60]!r}. "
            "Those of Qwen, Llama 3, Granite, Gemma 4 and GPT-OSS are."
        )
        return False


def _with_fixed_date(source: str) -> str:
    """The source is edited because transformers hands a template no function of ours."""
    day = datetime.strptime(FIXED_DATE, "%d %b %Y")
    return re.sub(r"""strftime_now\(\s*((["']).*?\2)\s*\)""", lambda c: day.strftime(c[1]), source)
