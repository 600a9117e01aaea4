"""The small records that every layer passes around."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal, NamedTuple

Message = dict[str, Any]
"""A chat message in OpenAI's format."""

ToolSchema = dict[str, Any]
"""A tool's description in OpenAI's format: `{"type": "function", "function": {...}}`."""

Metrics = dict[str, Any]

Ending = Literal[
    "finished", "turn_cap", "wasted_calls", "context_full", "crashed", "failed", "timed_out"
]
"""`crashed` is an agent's exception after a reply. The last two are never judged."""

CallKind = Literal["tool", "unknown_tool", "malformed", "not_run"]
"""What a call was: of a tool, of a name that no tool has, unparsed, or one that `check` refused."""

Blame = Literal["policy", "outage", "code"]
"""Whose doing an attempt's end is: the policy's, the infrastructure's, or the user's code's."""


@dataclass(frozen=True)
class Task:
    """One problem. The policy sees `prompt` alone.

    `labels` are the fields of the right answer, and `data` is anything else that tools or the
    reward need. Tasks with the same `id` fall in the same split; it defaults to the prompt's hash.
    """

    prompt: str
    labels: Mapping[str, Any] = field(default_factory=dict)
    data: Mapping[str, Any] = field(default_factory=dict)
    id: str = ""
    env: str = ""
    """The name of the task's environment. A job fills it in."""
    messages: Sequence[Message] = ()
    """Where a dataset's prompt is a conversation, the built-in agent opens with these instead."""


@dataclass(frozen=True)
class Sampling:
    """How to draw one turn. Temperature 0 is greedy."""

    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    stop: Sequence[str] = ()
    stop_ids: Collection[int] | None = None
    """In place of the sampler's own."""


@dataclass(frozen=True)
class ToolChoice:
    """What a client demands of a reply's tool calls."""

    required: bool = False
    name: str = ""
    parallel: bool = True


class Continuation(NamedTuple):
    """A prompt as the first `kept` ids of an earlier turn's prompt and reply, and then `added`."""

    earlier: "Sample | None"
    kept: int
    added: Sequence[int]

    def whole(self) -> list[int]:
        parts: list[Sequence[int]] = [self.added]
        earlier, kept = self.earlier, self.kept
        while earlier and kept:
            prompt = earlier.continuation
            if kept > prompt.kept:
                parts.append([*prompt.added, *earlier.ids][: kept - prompt.kept])
            earlier, kept = prompt.earlier, min(kept, prompt.kept)
        return list(chain.from_iterable(reversed(parts)))


class _PromptIds:
    """A field that reads as a list, and may be given as a `Continuation`.

    If each turn held its whole prompt, an episode's memory would grow as the square of its length.
    """

    def __get__(self, sample: "Sample | None", _: type) -> Sequence[int]:
        if sample is None:
            raise AttributeError("This field has no default.")
        prompt = sample.continuation
        return prompt.whole() if prompt.kept else prompt.added

    def __set__(self, sample: "Sample", ids: Sequence[int] | Continuation) -> None:
        vars(sample)["prompt_ids"] = (
            ids if isinstance(ids, Continuation) else Continuation(None, 0, ids)
        )


@dataclass(frozen=True)
class Sample:
    """One turn at token level, exactly as the sampler saw and wrote it."""

    prompt_ids: _PromptIds = _PromptIds()
    ids: Sequence[int] = ()
    logprobs: Sequence[float] = ()
    version: int = 0
    """The oldest version of the weights that sampled any of `ids`."""
    entropy: float = 0.0
    """Summed over `ids`."""
    cached_tokens: int = 0
    """How many of `prompt_ids` were not computed for this turn."""

    @property
    def continuation(self) -> Continuation:
        """The prompt as it is held."""
        return vars(self)["prompt_ids"]

    @property
    def prompt_length(self) -> int:
        return self.continuation.kept + len(self.continuation.added)

    def continuing(self, earlier: "Sample | None") -> Continuation:
        """The prompt as what it keeps of that turn, and what it adds."""
        if self.continuation.earlier is earlier:
            return self.continuation
        prompt = self.prompt_ids
        kept = shared_length([*earlier.prompt_ids, *earlier.ids], prompt) if earlier else 0
        return Continuation(earlier, kept, prompt[kept:])


@dataclass(frozen=True)
class Turn:
    """One call to the policy. A scripted or remote policy leaves no `sample`."""

    messages: Sequence[Message]
    reply: Message
    truncated: bool = False
    sample: Sample | None = None
    token_counts: Sequence[int] = ()
    """The lengths of the prompt and the reply, where the policy tells them."""
    started: float = 0.0
    ended: float = 0.0
    forced_ids: Sequence[int] = ()
    """The start of the reply that `tool_choice` dictated. It ends the sample's prompt."""
    original: Message | None = None
    """The reply as an endpoint sent it, where it has fields of its own that must go back."""

    @property
    def reply_ids(self) -> list[int]:
        return [*self.forced_ids, *(self.sample.ids if self.sample else ())]


@dataclass(frozen=True)
class ToolCall:
    """What a scripted policy yields to use a tool."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ToolResult:
    """One tool call and what came of it. `arguments` is empty when they did not parse."""

    turn: int
    name: str
    arguments: Mapping[str, Any]
    output: str
    is_error: bool = False
    started: float = 0.0
    ended: float = 0.0
    is_final: bool = False
    """Whether this call ended the episode."""
    kind: CallKind = "tool"


@dataclass(frozen=True)
class Reward:
    """What training maximises: one number, or one per turn. `components` are only logged."""

    value: float | Sequence[float]
    components: Mapping[str, float] = field(default_factory=dict)

    @property
    def total(self) -> float:
        return float(math.fsum(self.value) if isinstance(self.value, Sequence) else self.value)

    def per_turn(self, turns: int) -> list[float]:
        if isinstance(self.value, Sequence):
            return list(self.value)
        return [0.0] * (turns - 1) + [self.value]


@dataclass(frozen=True)
class Score:
    """The independent verdict on an episode. Training never sees it."""

    success: bool
    completed: bool = True
    """Whether the policy gave an answer at all, right or wrong."""
    fields: Mapping[str, bool] = field(default_factory=dict)


@dataclass(frozen=True)
class Trajectory:
    """All that training may know of an episode: its tokens, and a reward for each turn."""

    samples: Sequence[Sample]
    rewards: Sequence[float]
    lapses: Sequence[int] = ()
    """The turns that drew a reminder to submit."""
    answer_start: float = math.inf
    """How many of the last turn's tokens come before its answer, if it gives one."""


@dataclass(frozen=True)
class Episode:
    """One attempt at a task. Without a `reward` it is left out of training, not given 0."""

    task: Task
    turns: Sequence[Turn] = ()
    tool_results: Sequence[ToolResult] = ()
    ending: Ending = "finished"
    reward: Reward | None = None
    score: Score | None = None
    error: str = ""
    world: Any = field(default=None, compare=False, repr=False)
    """The episode's live `World`, while its reward and score are computed."""
    blame: Blame = "policy"
    retried: Sequence[Blame] = ()
    """The attempts that this one replaced."""
    final_turn: int = -1
    """The turn that ends the task's own conversation, which a side call may outlast."""
    toolbox: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)
    """The built-in agent's `Tool`s by name, while the reward and score are computed."""
    reminded_turns: Sequence[int] = ()
    """The turns that drew a reminder to submit."""
    lacks_score: bool = False
    """Whether its environment has a scorer, and this attempt never tested the policy."""

    @property
    def messages(self) -> list[Message]:
        """The task's conversation, as of its last turn."""
        last = self.turns[self.final_turn] if self.turns else None
        return [*last.messages, last.reply] if last else []

    @property
    def counts(self) -> bool:
        """Whether it belongs in a success rate: all do but those that never tested the policy."""
        tested = self.blame == "policy" or (self.blame == "code" and self.turns)
        return bool(tested or self.score or self.reward)

    @property
    def final_text(self) -> str:
        """The output of the tool that ended the episode, or else the last reply's text."""
        if final := [result.output for result in self.tool_results if result.is_final]:
            return final[0]
        return (self.messages[-1].get("content") or "") if self.turns else ""

    @property
    def samples(self) -> list[Sample]:
        return [turn.sample for turn in self.turns if turn.sample]

    def new_messages(self, turn: int) -> Sequence[Message]:
        """What a turn's prompt adds to the turn before it and that turn's reply."""
        seen = [*self.turns[turn - 1].messages, self.turns[turn - 1].reply] if turn else []
        messages = self.turns[turn].messages
        return messages[shared_length(seen, messages) :]

    def trajectory(self, answer_start: float = math.inf) -> Trajectory:
        if self.reward is None:
            return Trajectory((), ())
        rewards = self.reward.per_turn(len(self.turns))
        return Trajectory(self.samples, rewards, self.reminded_turns, answer_start)


Group = Sequence[Episode]
"""The attempts at one task that are compared with each other."""


def is_flat(group: Group) -> bool:
    """Whether the group's rewards give nothing to compare."""
    return len({episode.reward.total for episode in group if episode.reward}) < 2


@dataclass(frozen=True)
class Finding:
    """A reason to distrust an environment or a run: the evidence, and the first thing to change."""

    level: Literal["error", "warning", "info"]
    code: str
    message: str


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    if first == second[: len(first)]:  # the usual case, and much the quickest
        return len(first)
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
