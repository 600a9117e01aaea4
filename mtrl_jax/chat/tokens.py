"""A tokenizer used so that text which looks like a control token stays text."""

import json
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

from tokenizers import Tokenizer

MARK = f"q{secrets.token_hex(8)}q"
"""Stands in text for what must not be read as it is. No input can guess it."""
_MARKUP = re.compile(r"<.+>|\[[/A-Z_]+\]")
"""An added token of this shape has a meaning to the model, whether or not it is flagged special."""


class Tokens:
    def __init__(self, tokenizer: Any) -> None:
        backend = json.loads(tokenizer.backend_tokenizer.to_str())
        added = backend["added_tokens"]
        self.special = _any_of([token["content"] for token in added if token["special"]])
        for token in added:
            token["special"] |= bool(_MARKUP.fullmatch(token["content"]))
        self.ids = {token["content"]: token["id"] for token in added if token["special"]}
        """Of the control tokens: the special ones, and other markup."""
        self.control = _any_of(self.ids)
        self._plain = Tokenizer.from_str(json.dumps(backend))
        self._plain.no_padding()
        self._plain.no_truncation()
        self._plain.encode_special_tokens = True
        self._encode_text = lru_cache(256)(self._encode_text_uncached)
        self.count = max(self._plain.get_vocab().values()) + 1

    def encode(self, rendered: str) -> list[int]:
        ids: list[int] = []
        for index, piece in enumerate(self.control.split(rendered)):
            ids += [self.ids[piece]] if index % 2 else self._encode_text(piece)
        return ids

    def decode(self, ids: Sequence[int], markup: Collection[str] = ()) -> str:
        """Where ordinary tokens spell out one of `markup`, that comes back escaped."""
        own = {self.ids[name] for name in markup if name in self.ids}
        if not own:
            return self._plain.decode(list(ids), skip_special_tokens=False)
        spelled = _any_of(markup)
        runs = [(is_own, self.decode(list(run))) for is_own, run in groupby(ids, own.__contains__)]
        return "".join(text if is_own else escape(text, spelled) for is_own, text in runs)

    def _encode_text_uncached(self, text: str) -> list[int]:
        # JSON can carry half of a surrogate pair, which the tokenizer refuses.
        text = unescape(text).encode(errors="replace").decode()
        # The batch method lets other threads run meanwhile.
        return self._plain.encode_batch_fast([text], add_special_tokens=False)[0].ids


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
