"""A tokenizer used so that text which looks like a control token stays text."""

import json
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from itertools import groupby, zip_longest
from typing import Any

from tokenizers import AddedToken, Tokenizer

MARK = f"q{secrets.token_hex(8)}q"
"""Stands in text for what must not be read as it is. No input can guess it."""
_TAG = re.compile(r"<.+>")
_CONTROL = re.compile(r"<[|｜].+>|\[[/A-Z_]+\]")
"""Templates may put such a token together from parts, and tokenizers may not flag it special."""


class Tokens:
    def __init__(self, tokenizer: Any, markup: str) -> None:
        """`markup` is text that names each tag which the template or a reply gives a meaning to.

        Other added tokens, such as Gemma's HTML tags, are ordinary text.
        """
        backend = json.loads(tokenizer.backend_tokenizer.to_str())
        added = backend["added_tokens"]
        self.special = _any_of([token["content"] for token in added if token["special"]])
        for token in added:
            text = token["content"]
            if _CONTROL.fullmatch(text) or (_TAG.fullmatch(text) and text in markup):
                token["special"] = True
        control = [token for token in added if token["special"]]
        self.ids = {token["content"]: token["id"] for token in control}
        """Of the control tokens: the special ones, and other markup."""
        self.control = _any_of(self.ids)
        self._strips_before = {token["id"] for token in control if token["lstrip"]}
        self._strips_after = {token["id"] for token in control if token["rstrip"]}
        self._plain = Tokenizer.from_str(json.dumps(backend))
        self._plain.no_padding()
        self._plain.no_truncation()
        self._plain.encode_special_tokens = True
        self.count = max(self._plain.get_vocab().values()) + 1
        # SentencePiece puts a space before a prompt's first text. Later text goes behind this.
        self._plain.add_tokens([AddedToken(MARK, normalized=False)])
        self._encode_text = lru_cache(256)(self._encode_text_uncached)

    def encode(self, rendered: str) -> list[int]:
        """The ids of text that stands somewhere after the start of a prompt."""
        ids = [self.count]
        self.extend(ids, rendered)
        return ids[1:]

    def extend(self, ids: list[int], rendered: str) -> None:
        """Adds to a prompt's `ids` what the tokenizer would make of `rendered` in that place."""
        pieces = self.control.split(rendered)
        control_ids = [self.ids[name] for name in pieces[1::2]]
        for text, control_id in zip_longest(pieces[::2], control_ids):
            if ids and ids[-1] in self._strips_after:
                text = text.lstrip()
            if control_id in self._strips_before:
                text = text.rstrip()
            ids += self._encode_text(text, not ids)
            if control_id is not None:
                ids.append(control_id)

    def decode(self, ids: Sequence[int], markup: Collection[str] = ()) -> str:
        """Where ordinary tokens spell out one of `markup`, that comes back escaped."""
        markup_ids = {self.ids[name] for name in markup if name in self.ids}
        if not markup_ids:
            return unescape(self._plain.decode(list(ids), skip_special_tokens=False))
        text, spelled = "", _any_of(markup)
        for is_markup, run in groupby(ids, markup_ids.__contains__):
            decoded = self.decode(list(run))
            text += decoded if is_markup else escape(decoded, spelled)
        return text

    def _encode_text_uncached(self, text: str, is_first: bool) -> list[int]:
        # JSON can carry half of a surrogate pair, which the tokenizer refuses.
        text = unescape(text).encode(errors="replace").decode()
        # The batch method lets other threads run meanwhile.
        (encoded,) = self._plain.encode_batch_fast(
            [text if is_first else MARK + text], add_special_tokens=False
        )
        return encoded.ids if is_first else encoded.ids[1:]


def escape(value: Any, tokens: re.Pattern[str]) -> Any:
    """Break up `tokens` in users' and tools' text, so that it cannot forge a turn."""
    if isinstance(value, str):
        return tokens.sub(lambda found: found[0][0] + MARK + found[0][1:], value)
    if isinstance(value, Mapping):
        return {escape(key, tokens): escape(item, tokens) for key, item in value.items()}
    return [escape(item, tokens) for item in value] if isinstance(value, list | tuple) else value


def unescape(text: str) -> str:
    return text.replace(MARK, "")


def _any_of(names: Collection[str]) -> re.Pattern[str]:
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
