"""An agent's handle on one episode, which records all that passes through it."""

import copy
import time
from collections.abc import AsyncIterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mtrl_jax.chat.messages import INVALID_CALL, call_arguments, clean_messages, clean_tools
from mtrl_jax.envs.answers import parse_answer
from mtrl_jax.envs.calling import EpisodeThread
from mtrl_jax.envs.environment import Environment, NotRun, World
from mtrl_jax.envs.outages import is_outage
from mtrl_jax.envs.submit import REMINDER
from mtrl_jax.envs.tools import Tool, output_text
from mtrl_jax.envs.values import canonical
from mtrl_jax.errors import RunError, UserError, message_of, suggest
from mtrl_jax.records import (
    CallKind,
    Ending,
    Episode,
    Message,
    Sampling,
    Task,
    ToolChoice,
    ToolResult,
    ToolSchema,
    Turn,
    shared_length,
)
from mtrl_jax.rollouts.responders import ChatCall, ContextFull, ModelResponder, OnText, Responder
from mtrl_jax.rollouts.side_calls import added_messages, final_turn

JSON_ADVICE = "A tool call is one JSON object with a name and its arguments."


class EpisodeOver(BaseException):
    """A budget is spent, or a tool has ended the episode.

    It is not an Exception, so that an agent's own retry loop lets it pass.
    """


class Rollout:
    """What an agent, `async def agent(rollout)`, is given.

    `task` is the task, `messages` the opening messages and `tools` the environment's tool schemas.
    `open`, `take_turn` and `episode` are for whoever runs the agent.
    """

    def __init__(
        self,
        task: Task,
        policy: Responder,
        sampling: Sampling,
        max_turns: int,
        seed: int,
        max_wasted_calls: int | None = None,
    ) -> None:
        self.task, self.sampling = task, sampling
        self.messages: list[Message] = []
        self.tools: list[ToolSchema] = []
        self.responder, self._max_turns, self._seed = policy, max_turns, seed
        self._max_wasted_calls = max_wasted_calls
        self.world: World | None = None
        self.thread = EpisodeThread()
        self.toolbox: dict[str, Tool] = {}
        self.turns: list[Turn] = []
        self.tool_results: list[ToolResult] = []
        self._ending: Ending = "finished"
        self._calls = self._open_calls = 0
        self._submits = False
        self._reminded_turns: list[int] = []
        self._last_tools: list[ToolSchema] = []
        self._seconds, self._counted_until = 0.0, time.monotonic()

    @property
    def seconds(self) -> float:
        """Its age, without the time that it waited for our sampler, which others share."""
        is_waiting = self._open_calls and isinstance(self.responder, ModelResponder)
        return self._seconds + (0 if is_waiting else time.monotonic() - self._counted_until)

    @property
    def is_over(self) -> bool:
        """Whether a tool has ended the episode. Another `chat` or `run_tool` ends the agent."""
        return any(result.is_final for result in self.tool_results)

    async def chat(
        self,
        messages: Sequence[Any],
        tools: Sequence[ToolSchema] | None = None,
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> Message:
        """One turn: the policy's reply. At the turn or context limit, this ends the agent."""
        stop = [stop] if isinstance(stop, str) else stop
        turn = await self.take_turn(
            messages, self.tools if tools is None else tools, max_tokens, stop
        )
        return copy.deepcopy(turn.reply)

    async def run_tool(self, requested: Mapping[str, Any]) -> Message:
        """The tool message that answers one of a reply's `tool_calls`."""
        if self.is_over:
            raise EpisodeOver
        name, arguments = requested["function"]["name"], call_arguments(requested)
        turn, started = len(self.turns) - 1, time.time()
        kind: CallKind = "tool"
        try:
            if name == INVALID_CALL or arguments is None:
                kind = "malformed"
                raise ValueError((arguments or {}).get("advice", JSON_ADVICE))
            if name not in self.toolbox:
                kind = "unknown_tool"
                raise ValueError(f"No tool is named '{name}'. {suggest(name, self.toolbox)}")
            output = await self.thread.call(self.toolbox[name].run, copy.deepcopy(arguments))
            if isinstance(output, AsyncIterable):
                output = [item async for item in output]
            text, is_error = output_text(output), False
        except Exception as error:
            if is_outage(error) or isinstance(error, RunError):  # not the policy's mistake
                raise
            kind = "not_run" if isinstance(error, NotRun) else kind
            text, is_error = f"Error: {message_of(error) or type(error).__name__}".strip(), True
        is_final = not is_error and self.toolbox[name].ends_episode
        self.tool_results.append(
            ToolResult(
                turn, name, arguments or {}, text, is_error, started, time.time(), is_final, kind
            )
        )
        return {"role": "tool", "tool_call_id": requested.get("id", ""), "content": text}

    async def respond(self, reply: Message) -> Message | None:
        """What follows a reply without tool calls, or None when the episode is done.

        That is the world's answer. Once the world has none, it is one reminder to submit.
        """
        if self._reminded_turns:
            return None
        text = None
        if self.world and overrides(self.world, "respond"):
            text = await self.thread.call(self.world.respond, reply["content"])
        if text is None and self._submits and parse_answer(reply["content"]) is None:
            text = REMINDER
            self._reminded_turns.append(len(self.turns) - 1)
        return None if text is None else {"role": "user", "content": str(text)}

    async def open(self, environment: Environment) -> None:
        task = self.task
        if environment.world is World:  # runs none of the user's code, so it needs no thread
            self.toolbox = environment.toolbox(World(self.task))
        else:
            self.world = world = await self.thread.call(
                environment.world, self.task, if_abandoned=_close
            )
            self.toolbox = await self.thread.call(environment.toolbox, world)
            if overrides(world, "first_message"):
                if task.messages:
                    raise UserError(
                        f"Task {task.id} has messages, and its world has a first_message. Keep one."
                    )
                task = replace(task, prompt=str(await self.thread.call(world.first_message)))
        self.messages = environment.opening(task, self.toolbox)
        if submit := environment.submit_tool(self.task, self.toolbox):
            self.toolbox[submit.name], self._submits = submit, True
        self.tools = [tool.schema for tool in self.toolbox.values()]

    async def take_turn(
        self,
        messages: Any,
        tools: Any,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        on_text: OnText | None = None,
        choice: ToolChoice | None = None,
    ) -> Turn:
        if self.is_over:
            raise EpisodeOver
        # Temperature and top-p stay the job's, or the learner's ratio would not start at 1.
        cap = min(max_tokens or self.sampling.max_tokens, self.sampling.max_tokens)
        sampling = replace(self.sampling, max_tokens=cap, stop=stop)
        messages, tools = self._cleaned(messages), clean_tools(tools)
        has_same_tools = tools == self._last_tools
        offered = self._last_tools if has_same_tools else copy.deepcopy(tools)
        if len(self.turns) + self._open_calls >= self._max_turns:
            self._ending = "turn_cap"
            raise EpisodeOver
        if self._has_wasted_too_many():
            self._ending = "wasted_calls"
            raise EpisodeOver
        request = ChatCall(
            messages,
            tools,
            sampling,
            self._seed,
            self._calls,
            self.turns,
            self.task,
            on_text,
            self._submits,
            choice or ToolChoice(),
            has_same_tools,
        )
        self._calls += 1
        self._count_open_calls(+1)
        started = time.time()
        try:
            turn = await self.responder(request)
        except ContextFull:
            self._ending = "context_full"
            if not self.turns:
                raise
            raise EpisodeOver from None
        finally:
            self._count_open_calls(-1)
        self._ending = self._ending if self.turns else "finished"  # a shorter prompt did fit
        self.turns.append(replace(turn, started=started, ended=time.time()))
        self._last_tools = offered
        return self.turns[-1]

    def episode(self) -> Episode:
        results = self.tool_results or _results_in(self.turns)
        final = final_turn(self.task, self.turns)
        # A reminder that the turn cap kept from the policy does not count.
        reminded = tuple(turn for turn in self._reminded_turns if turn + 1 < len(self.turns))
        played = self.task, tuple(self.turns), tuple(results), self._ending
        return Episode(*played, final_turn=final, reminded_turns=reminded)

    def _count_open_calls(self, change: int) -> None:
        self._seconds, self._counted_until = self.seconds, time.monotonic()
        self._open_calls += change

    def _cleaned(self, messages: Any) -> list[Message]:
        """Turns share the messages that they have in common, which are cleaned only once."""
        known = self.turns[-1].messages if self.turns else []
        cleaned = clean_messages(messages, known)
        shared = shared_length(known, cleaned)
        return [*known[:shared], *cleaned[shared:]]

    def _has_wasted_too_many(self) -> bool:
        """A call is wasted if it fails, or repeats an earlier one and gets the same result."""
        if self._max_wasted_calls is None:
            return False
        results = self.tool_results
        useful = {(r.name, canonical(r.arguments), r.output) for r in results if not r.is_error}
        return len(results) - len(useful) > self._max_wasted_calls


def overrides(world: World, method: str) -> bool:
    """A method that it only inherits does nothing, and so needs no thread."""
    own = getattr(world, method, None)
    return own is not None and getattr(own, "__func__", None) is not getattr(World, method)


def _close(world: World) -> Any:
    return world.close()


def _results_in(turns: Sequence[Turn]) -> Iterator[ToolResult]:
    """The calls of an agent that runs its own tools, as far as later prompts show them."""
    outputs = {
        message.get("tool_call_id"): (message["content"], turn.started)
        for turn, _, message in reversed(list(added_messages(turns)))
    }
    for index, turn in enumerate(turns):
        for requested in turn.reply.get("tool_calls", ()):
            name, arguments = requested["function"]["name"], call_arguments(requested) or {}
            text, seen = outputs.get(requested["id"], ("", turn.ended))
            is_error = name == INVALID_CALL or text.startswith("Error")
            kind: CallKind = "malformed" if name == INVALID_CALL else "tool"
            yield ToolResult(index, name, arguments, text, is_error, turn.ended, seen, kind=kind)
