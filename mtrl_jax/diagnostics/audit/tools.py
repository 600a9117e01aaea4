"""Do the same calls and replies get the same answers, in fresh and in interleaved episodes?"""

import asyncio
import math
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from mtrl_jax.chat.messages import tool_call
from mtrl_jax.envs.environment import Environment
from mtrl_jax.envs.tools import Tool
from mtrl_jax.envs.values import as_schema_type, to_json
from mtrl_jax.errors import UserError, describe
from mtrl_jax.records import Episode, Finding, Task, ToolCall, ToolResult, shared_length
from mtrl_jax.rollouts.agent import tool_agent
from mtrl_jax.rollouts.responders import scripted_responder
from mtrl_jax.rollouts.rollout import EpisodeOver, Rollout, overrides
from mtrl_jax.rollouts.runner import tear_down
from mtrl_jax.settings import RolloutSettings

CALL_TIMEOUT_S = 30.0
CLOCK_TICK_S = 1.05
"""The last replay waits for this, so that a clock shows even if it counts whole seconds."""
_PLACEHOLDERS = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}
_TEMPORARY = re.compile(rf"{re.escape(tempfile.gettempdir())}/(mtrl-|tmp)\w+")
_MISSING = re.compile(r"Error: .*(invalid tool_name|unknown tool|not implemented)", re.I)


class Outcome(NamedTuple):
    kind: Literal["result", "error", "hung", "not_run"]
    text: str


@dataclass
class Probe:
    """One call in one task's sequence, and what it returned each time."""

    call: ToolCall
    guessed: bool = False
    """Whether some argument is a placeholder rather than the task's value."""
    fresh: list[Outcome] = field(default_factory=list)
    interleaved: list[Outcome] = field(default_factory=list)


Probes = list[tuple[Task, list[Probe]]]


async def probe_tools(
    settings: RolloutSettings, environment: Environment, tasks: Sequence[Task]
) -> Probes:
    return await _Prober(settings, environment).run(tasks)


async def visit(
    settings: RolloutSettings, environment: Environment, tasks: Sequence[Task]
) -> Probes:
    """Each call once."""
    prober = _Prober(settings, environment)
    return [(task, await prober.first_visit(task)) for task in tasks]


async def openings(
    settings: RolloutSettings, environment: Environment, tasks: Sequence[Task]
) -> dict[str, str]:
    """Each world's first message by task id. Empty where episodes open with the task's prompt."""
    prober, found = _Prober(settings, environment), {}
    for task in tasks:
        if (opening := await prober.opening(task)) is None:
            return {}
        found[task.id] = opening
    return found


class _Prober:
    def __init__(self, settings: RolloutSettings, environment: Environment) -> None:
        # `submit` is ours, and needs no probing.
        self._settings, self._environment = settings, replace(environment, answer_schemas=None)
        self._timeout = min(settings.rollout_timeout, CALL_TIMEOUT_S)
        self._hung: dict[str, Outcome] = {}

    async def run(self, tasks: Sequence[Task]) -> Probes:
        started = time.monotonic()
        probes = [(task, await self.first_visit(task)) for task in tasks]
        for replay in range(2):
            await asyncio.sleep(replay * max(started + CLOCK_TICK_S - time.monotonic(), 0))
            for task, sequence in probes:
                async with self._episode(task) as rollout:
                    for probe in sequence:
                        probe.fresh.append(await self._call(rollout, probe.call))
        async with AsyncExitStack() as stack:
            # Each task twice, since the rollouts of a group run side by side.
            episodes = [
                (await stack.enter_async_context(self._episode(t)), s) for t, s in probes * 2
            ]
            for index in range(max(len(sequence) for _, sequence in probes)):
                for rollout, sequence in episodes:
                    for probe in sequence[index : index + 1]:
                        probe.interleaved.append(await self._call(rollout, probe.call))
        return probes

    async def first_visit(self, task: Task) -> list[Probe]:
        """The calls of the last scripted policy, then each tool that it did not call."""
        async with self._episode(task) as rollout:
            with suppress(Exception, EpisodeOver):
                await asyncio.wait_for(tool_agent(rollout), self._timeout)
            sequence = [
                Probe(ToolCall(r.name, r.arguments), fresh=[_comparable(r)])
                for r in rollout.tool_results
            ]
            called = {probe.call.name for probe in sequence}
            for tool in (tool for tool in rollout.toolbox.values() if tool.name not in called):
                sequence.append(probe := _filled(tool, task))
                probe.fresh.append(await self._call(rollout, probe.call))
        return sequence

    async def opening(self, task: Task) -> str | None:
        async with self._episode(task) as rollout:
            if rollout.world and overrides(rollout.world, "first_message"):
                return rollout.messages[-1]["content"]
        return None

    @asynccontextmanager
    async def _episode(self, task: Task) -> AsyncIterator[Rollout]:
        script = [lambda *_: "", *self._environment.policies.values()][-1]
        policy = scripted_responder(lambda _: script)
        rollout = Rollout(task, policy, self._settings.sampling, self._settings.max_turns, seed=0)
        try:
            try:
                await asyncio.wait_for(
                    rollout.open(self._environment), self._settings.rollout_timeout
                )
            except Exception as error:
                raise UserError(f"The world of task {task.id} failed. {describe(error)}") from error
            yield rollout
        finally:
            await tear_down(rollout)

    async def _call(self, rollout: Rollout, call: ToolCall) -> Outcome:
        rollout.tool_results.clear()  # or a tool that ends the episode would end the probing
        if call.name not in self._hung:
            try:
                answer = rollout.run_tool(tool_call(call.name, to_json(call.arguments)))
                await asyncio.wait_for(answer, self._timeout)
                return _comparable(rollout.tool_results[-1])
            except TimeoutError:
                self._hung[call.name] = Outcome(
                    "hung", f"Error: no answer within {self._timeout:g} s"
                )
            except Exception as error:
                return Outcome("error", f"Error: {describe(error)}")
        return self._hung[call.name]


def tool_findings(probes: Probes, start_afresh: Callable[[], Probes]) -> Iterator[Finding]:
    """`start_afresh` repeats the probing on a newly loaded environment."""
    of_tool = by_tool(probes)
    unstable = {name for name, own in of_tool.items() if any(map(_differs, own))}
    # What repeats exactly from a new start is not random: something was remembered.
    again = by_tool(start_afresh()) if unstable else {}
    for name in sorted(unstable):
        differing = list(filter(_differs, of_tool[name]))
        evidence = _show_difference(differing[0])
        if again.get(name) == of_tool[name] or all(map(_looks_remembered, differing)):
            advice = (
                "Keep state in a World, which each episode gets anew, not in a global or a file."
            )
            yield Finding("error", "state_leak", f"Episodes affect each other: {evidence} {advice}")
        else:
            advice = (
                "A group's rewards would differ by luck. Draw from the World's `rng`, fix the "
                "clock, or replay recorded responses."
            )
            yield Finding("error", "nondeterministic_tool", f"In two episodes, {evidence} {advice}")

    outputs = {name: [probe.fresh[0].text for probe in own] for name, own in of_tool.items()}
    if missing := [name for name, texts in outputs.items() if all(map(_MISSING.match, texts))]:
        message = f"Declared but not implemented: {', '.join(missing)}. Implement or remove them."
        yield Finding(
            "error" if len(missing) == len(outputs) else "warning", "tool_missing", message
        )
    if silent := [name for name, texts in outputs.items() if set(texts) == {"null"}]:
        message = f"These tools returned nothing on any task: {', '.join(silent)}."
        yield Finding("warning", "tool_returns_nothing", message)
    for name, texts in outputs.items():
        kinds = {probe.fresh[0].kind for probe in of_tool[name]}
        if "not_run" in kinds:
            message = f"{name} was not called, since by its own declaration it may destroy data."
            yield Finding("info", "tool_unchecked", message)
        elif name not in missing and "result" not in kinds:
            if all(probe.guessed for probe in of_tool[name]):
                message = (
                    f"{name} was not checked: no column or scripted policy gives its arguments."
                )
                yield Finding("info", "tool_unchecked", message)
            else:
                message = f"{name} failed on all {len(texts)} tasks tried. {texts[0][:200]}"
                yield Finding("warning", "tool_failing", message)


def world_findings(episodes: Iterable[Episode]) -> Iterator[Finding]:
    """Wherever two episodes of a task agree so far, the world should say the same next."""
    said: dict[tuple[str, str], str] = {}
    for episode in episodes:
        messages = episode.messages
        for index, message in enumerate(messages):
            if message["role"] != "user":
                continue
            text = _TEMPORARY.sub("[folder]", message["content"])
            if (first := said.setdefault((episode.task.id, str(messages[:index])), text)) != text:
                yield Finding(
                    "warning",
                    "nondeterministic_world",
                    f"At the same point of task {episode.task.id}, the world said "
                    f"{_contrast(first, text)}. A group's rewards would differ by luck, and a test "
                    "could not be repeated. Draw from the World's `rng`, or from a game's seed.",
                )
                return


def _comparable(result: ToolResult) -> Outcome:
    """Without what differs harmlessly: a temporary folder's name, or a result that is not read."""
    text = "done" if result.is_final else _TEMPORARY.sub("[folder]", result.output)
    if result.kind == "not_run":
        return Outcome("not_run", text)
    return Outcome("error" if result.is_error else "result", text)


def _filled(tool: Tool, task: Task) -> Probe:
    arguments = tool.arguments_from({**task.labels, **task.data})
    schemas: Mapping[str, Any] = tool.parameters.get("properties", {})
    missing = [
        n for n in schemas if n in tool.parameters.get("required", ()) and n not in arguments
    ]
    # A lookup's one argument is most likely the id in the prompt.
    ids = re.findall(r"[\w-]*\d[\w-]*", task.prompt) if len(missing) == 1 else []
    guesses = {}
    for name in missing:
        placeholder = _PLACEHOLDERS.get(str(schemas[name].get("type")), "example")
        named = [as_schema_type(text, schemas[name]) for text in ids]
        fitting = [value for value in named if type(value) is type(placeholder)]
        guesses[name] = (schemas[name].get("enum") or fitting or [placeholder])[0]
    return Probe(ToolCall(tool.name, arguments | guesses), bool(guesses))


def by_tool(probes: Probes) -> dict[str, list[Probe]]:
    of_tool = defaultdict(list)
    for probe in (probe for _, sequence in probes for probe in sequence):
        of_tool[probe.call.name].append(probe)
    return of_tool


def _differs(probe: Probe) -> bool:
    return len({*probe.fresh, *probe.interleaved}) > 1


def _looks_remembered(probe: Probe) -> bool:
    """For state that loading again does not reset: it settles, grows or counts in equal steps."""
    first, second, third = probe.fresh
    if first == second == third or {second, third} == set(probe.interleaved) - {first} == {second}:
        return True
    numbers = [
        [len(text), *map(float, re.findall(r"-?\d+(?:\.\d+)?", text))] for _, text in probe.fresh
    ]
    return any(
        a != b and math.isclose(b - a, c - b) for a, b, c in zip(*numbers, strict=False)
    ) and (len({*probe.fresh, *probe.interleaved}) == len(probe.fresh + probe.interleaved))


def _show_difference(probe: Probe) -> str:
    first = probe.fresh[0]
    other = next(outcome for outcome in probe.fresh + probe.interleaved if outcome != first)
    arguments = ", ".join(f"{name}={value!r}" for name, value in probe.call.arguments.items())
    return f"{probe.call.name}({arguments[:120]}) returned {_contrast(first.text, other.text)}."


def _contrast(first: str, other: str) -> str:
    start = max(shared_length(first, other) - 40, 0)
    one, two = (("..." if start else "") + text[start : start + 100] for text in (first, other))
    return f"`{one}` and then `{two}`"
