"""Guesses at a reply's next tokens, for speculative decoding (Leviathan et al. 2023).

An agent's tool calls are mostly fixed syntax and copied values. So the drafter looks the last few
tokens up in earlier replies and in the request's own context, and proposes what followed there. It
counts how often each kind of match was right, and a draft ends where it is unlikely to be kept.

Token ids are held as the characters of a string, which Python slices, hashes and searches quickly.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

NGRAM_LENGTHS = (12, 4, 2, 1)
CONTEXT_TOKENS = 2048
"""How far back a request's own context is searched."""
MAX_NGRAMS = 500_000
"""A server's table is emptied at this size, which is about 100 MB."""
GOOD_ENOUGH = 0.7
"""A guess with this chance of being right ends the search for a better one."""
MEMORY = 64
"""About this many of the latest guesses of a kind decide how far it is trusted."""


@dataclass(slots=True)
class HitRate:
    """How often guesses of one kind were right."""

    value: float = 0.5
    count: int = 2

    def add(self, was_right: bool) -> None:
        self.count = min(self.count + 1, MEMORY)
        self.value += (was_right - self.value) / self.count


class Guess(NamedTuple):
    token: int
    chance: float
    """That this token, and all before it in the draft, are the ones sampled."""
    hit_rate: HitRate


class Drafter:
    def __init__(self) -> None:
        self._followers: dict[str, dict[str, int]] = {}
        """For each n-gram in earlier replies, how often each token came next."""
        self._replies: set[str] = set()
        self._hit_rates: dict[tuple[int, int], HitRate] = defaultdict(HitRate)

    def learn(self, prompt_ids: Sequence[int], reply_ids: Sequence[int]) -> None:
        """Remember a finished reply."""
        if len(self._followers) > MAX_NGRAMS:
            self._followers.clear()
            self._replies.clear()
        text = as_text([*prompt_ids[-NGRAM_LENGTHS[0] :], *reply_ids])
        if text in self._replies:
            return  # rollouts that agree on one task say no more about the next than one does
        self._replies.add(text)
        for length in NGRAM_LENGTHS:
            for end in range(max(len(text) - len(reply_ids), length), len(text)):
                followers = self._followers.setdefault(text[end - length : end], {})
                followers[text[end]] = followers.get(text[end], 0) + 1

    def propose(
        self, context: str, longest: int, least_chance: float, stop_ids: Collection[int]
    ) -> list[Guess]:
        """A draft. Its last guess may be below `least_chance`, so that there is one to `score`."""
        draft: list[Guess] = []
        recent, chance = context[-NGRAM_LENGTHS[0] :], 1.0
        while len(draft) < longest and chance >= least_chance:
            best_token, best = "", HitRate(value=-1)
            for token, hit_rate in self._candidates(context, recent):
                if hit_rate.value > best.value:
                    best_token, best = token, hit_rate
                if best.value >= GOOD_ENOUGH:
                    break
            if not best_token or ord(best_token) in stop_ids:  # nothing is drawn after a stop
                break
            chance *= best.value
            draft.append(Guess(ord(best_token), chance, best))
            recent = recent[1 - NGRAM_LENGTHS[0] :] + best_token
        return draft

    def score(self, draft: Sequence[Guess], sampled: Sequence[int]) -> None:
        """Compare a draft with what was sampled, whether or not the draft was computed."""
        for guess, token in zip(draft, sampled, strict=False):
            guess.hit_rate.add(guess.token == token)
            if guess.token != token:
                break

    def _candidates(self, context: str, recent: str) -> Iterator[tuple[str, HitRate]]:
        """Tokens that have followed `recent`, from the longest match to the shortest."""
        for length in NGRAM_LENGTHS:
            ngram = recent[-length:]
            if followers := self._followers.get(ngram):
                token = max(followers, key=followers.__getitem__)
                # A token that always followed is a better guess than one of many.
                agreement = 4 * followers[token] // (sum(followers.values()) + 1)
                yield token, self._hit_rates[length, agreement]
            if (found := context.rfind(ngram, 0, -1)) >= 0:
                yield context[found + len(ngram)], self._hit_rates[length, -1]


def as_text(ids: Sequence[int]) -> str:
    return np.array(ids, "<u4").tobytes().decode("utf-32-le", "surrogatepass")
