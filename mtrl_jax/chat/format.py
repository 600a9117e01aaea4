"""A model's chat template and tokenizer, used so that sampled ids are never tokenised again."""

import copy
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mtrl_jax.chat.conversation import with_names_in_content, with_results_in_call_order
from mtrl_jax.chat.messages import call_arguments, tool_call
from mtrl_jax.chat.reader import ReplyReader
from mtrl_jax.chat.template import PROBE, PROBE_TOOLS, Template
from mtrl_jax.chat.tokens import MARK, Tokens, escape
from mtrl_jax.errors import UserError, describe
from mtrl_jax.io.files import read_json_object
from mtrl_jax.records import Message, ToolSchema, shared_length

_TOKENIZER_PROBE: Sequence[Message] = (
    {"role": "user", "content": "Hi,  it's 2024.\n\n\t<td>é 한</td> "},
    {"role": "assistant", "content": "Yes"},
    {"role": "user", "content": " So?\n"},
)


class ChatFormat:
    def __init__(
        self,
        tokenizer: Any,
        stop_ids: Collection[int] = (),
        as_in_format_1: bool = False,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """`tokenizer` is a fast transformers tokenizer. Its template is completed in place."""
        self.tokenizer, self._template = tokenizer, Template(tokenizer, as_in_format_1)
        self._tokens = Tokens(tokenizer, self._template.markup)
        self.template_source = self._template.source
        self.token_count, self.knows_tools = self._tokens.count, self._template.knows_tools
        self.format = self._template.format
        if missing := [name for name in self.format.tokens if name not in self._tokens.ids]:
            raise UserError(f"The chat template needs the token {missing[0]}, and there is none.")
        self._set_kwargs(template_kwargs or {})
        self._require_same_ids_as_transformers()
        ends = [self._tokens.ids[name] for name in self.format.stops or [self._end_text]]
        self.stop_ids = {*ends, tokenizer.eos_token_id, *stop_ids} - {None}

    @classmethod
    def load(
        cls,
        folder: Path,
        as_in_format_1: bool = False,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> "ChatFormat":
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
        return cls(tokenizer, stop_ids, as_in_format_1, template_kwargs)

    def with_kwargs(self, template_kwargs: Mapping[str, Any]) -> "ChatFormat":
        """The same format with these on top of its own `template_kwargs`."""
        changed = copy.copy(self)
        if template_kwargs:
            changed._set_kwargs({**self.template_kwargs, **template_kwargs})
        return changed

    def encode_prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema],
        sampled: Mapping[int, Sequence[int]] | None = None,
    ) -> list[int]:
        """The ids that ask for the next reply. `sampled` has ids to keep, by message index."""
        messages = with_names_in_content(with_results_in_call_order(messages))
        # Whether a thought that is empty stays in the history is for the template to say.
        kept = {i: ids for i, ids in (sampled or {}).items() if not self._thinks_nothing(ids)}
        for index, message in enumerate(messages):
            if index not in kept and self.format.is_misplaced(message):
                kept[index] = self.encode_reply(message, messages[:index])
        # By the ids, not the message: some clients leave reasoning out of the history they send.
        thinking = {i for i, ids in kept.items() if self.reader(messages[:i], tools).thinks(ids)}
        text = self._render_with_gaps(messages, tools, kept, thinking)
        # Where the template drops earlier reasoning, the reply is encoded anew and so branches.
        if dropped := [index for index in thinking if _gap(index, "think") not in text]:
            kept = {index: ids for index, ids in kept.items() if index not in dropped}
            text = self._render_with_gaps(messages, tools, kept, thinking)
        ids: list[int] = []
        for index, reply in sorted(kept.items()):
            before, gap, text_after = text.partition(self._write(self._stand_in(messages, index)))
            if not gap:
                continue
            if index in thinking:
                before = before.partition(_gap(index, "think"))[0]
                if not self._begins_thought(messages[:index]):
                    before = before.rpartition(self.format.thought_start)[0]
            reply, text = self._with_one_end(reply, text_after)
            self._tokens.extend(ids, before)
            ids += reply
        self._tokens.extend(ids, text)
        return ids

    def encode_reply(self, message: Message, asked: Sequence[Message] = ()) -> list[int]:
        """The ids of a demonstrated reply to `asked`, as the model would have sampled them."""
        message = _escaped(message, self._tokens.special)
        text, in_thought = self._write(message), self._begins_thought(asked)
        is_closed = self._prompt_end(asked).endswith(self.format.write_thought("").rstrip())
        reasoning = "" if is_closed else message.get("reasoning_content", "")
        expects_thought = in_thought or self._writes_empty_thought
        if reasoning or (expects_thought and self.format.thought_end not in text):
            text = self.format.write_thought(reasoning, in_thought) + text
        stops = self.format.stops
        end = stops.after_calls if stops and "tool_calls" in message else self._end_text
        return [*self._tokens.encode(text), self._tokens.ids[end]]

    def start_of_call(self, name: str, asked: Sequence[Message] = ()) -> list[int]:
        """The ids after which a reply to `asked` can only be a call: of `name`, or of any tool."""
        thought = self.format.write_thought("", True) if self._begins_thought(asked) else ""
        call = self.format.start_of_call(escape(name, self._tokens.special))
        return self._tokens.encode(thought + call)

    def reader(
        self, asked: Sequence[Message], tools: Sequence[ToolSchema], stop: Sequence[str] = ()
    ) -> ReplyReader:
        """For the reply to `asked`."""
        in_thought = self._begins_thought(asked)
        return ReplyReader(self._tokens, self.format, self.stop_ids, in_thought, tools, stop)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokens.decode(ids[:-1] if ids and ids[-1] in self.stop_ids else ids)

    def _set_kwargs(self, template_kwargs: Mapping[str, Any]) -> None:
        """They can change how a prompt ends, so that is probed with them."""
        self._template.check_kwargs(template_kwargs)
        self.template_kwargs = dict(template_kwargs)
        self._after_user = self._after_tool = self._render(PROBE[:1], []).rstrip()
        with suppress(UserError):  # from a template whose tools are refused
            self._after_tool = self._render(PROBE, PROBE_TOOLS).rstrip()
        closing = self._render([PROBE[0], {"role": "assistant", "content": MARK}], [], False)
        tag = self.format.thought_end
        self._writes_empty_thought = closing.count(tag) > self._after_user.count(tag)
        if not (end := self._tokens.special.search(closing.rpartition(MARK)[2])):
            raise UserError("The chat template ends a reply with no special token to stop at.")
        self._end_text = end[0]

    def _require_same_ids_as_transformers(self) -> None:
        """We tokenise a prompt piece by piece, which not every tokenizer need allow."""
        text = self._render(_TOKENIZER_PROBE, [])
        ours: list[int] = []
        self._tokens.extend(ours, text)
        theirs = self.tokenizer.encode(text, add_special_tokens=False)
        if ours != theirs:
            at = shared_length(ours, theirs)
            ours_there, theirs_there = (
                self.tokenizer.convert_ids_to_tokens(ids[at : at + 3]) for ids in (ours, theirs)
            )
            raise UserError(
                f"The tokenizer of {self.tokenizer.name_or_path or 'the model'} is not supported: "
                f"a sample prompt would have the tokens {ours_there} where transformers gives "
                f"{theirs_there}."
            )

    def _prompt_end(self, asked: Sequence[Message]) -> str:
        """A prompt that ends as that of `asked` does."""
        return self._after_tool if asked and asked[-1]["role"] == "tool" else self._after_user

    def _begins_thought(self, asked: Sequence[Message]) -> bool:
        return self._prompt_end(asked).endswith(self.format.thought_start)

    def _thinks_nothing(self, ids: Sequence[int]) -> bool:
        start, end = map(re.escape, (self.format.thought_start, self.format.thought_end))
        return bool(re.match(rf"\s*{start}\s*{end}", self.decode(ids[:32])))

    def _with_one_end(self, reply: Sequence[int], text_after: str) -> tuple[Sequence[int], str]:
        """Both the reply and the template's text after it may hold the end of the turn."""
        if reply[-1] not in self.stop_ids:
            return reply, text_after
        if self.format.stops:  # in the history, the right end depends on what follows
            return reply[:-1], text_after
        return reply, text_after.split(self._end_text, 1)[-1]

    def _write(self, message: Message) -> str:
        return self.format.write(message["content"], message.get("tool_calls", ()))

    def _stand_in(self, messages: Sequence[Message], index: int) -> Message:
        """What the template gets for a reply whose ids are kept."""
        gap = _gap(index, "reply")
        if not (self.format.stops and "tool_calls" in messages[index]):
            return {"role": "assistant", "content": gap}
        # These templates need the calls to show their results.
        calls = escape(messages[index]["tool_calls"], self._tokens.special)
        calls = [tool_call(call["function"]["name"], {gap: 0}, call["id"]) for call in calls]
        return {"role": "assistant", "content": "", "tool_calls": calls}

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
                # Instructions and earlier replies may speak of <think> and mean the token.
                is_foreign = message["role"] in ("user", "tool")
                tokens = self._tokens.control if is_foreign else self._tokens.special
                shown.append(_escaped(message, tokens))
                continue
            stand_in = self._stand_in(messages, index)
            if index in thinking:
                stand_in = self.format.with_thought(stand_in, _gap(index, "think"))
            shown.append(stand_in)
        return self._render(shown, escape(tools, self._tokens.special))

    def _render(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema], ask: bool = True
    ) -> str:
        kwargs = escape(self.template_kwargs, self._tokens.special)
        return self._template.render(messages, tools, kwargs, ask)


def _escaped(message: Message, tokens: re.Pattern[str]) -> Message:
    """Arguments are escaped as values, since their JSON can spell a token in other characters."""
    escaped = escape(message, tokens)
    for call in escaped.get("tool_calls", ()):
        name = call["function"]["name"]
        if (arguments := call_arguments(call)) is None:
            raise UserError(f"The arguments of a call to {name[:80]} are not a JSON object.")
        call["function"] = tool_call(name, escape(arguments, tokens))["function"]
    return escaped


def _gap(index: int, part: str) -> str:
    return f"{part}{index}{MARK}{index}{part}"
