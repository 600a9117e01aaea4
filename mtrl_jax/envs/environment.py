"""What a user describes: tasks, tools, a reward and an independent score."""

import random
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from mtrl_jax.algorithms.seeds import derive_seed
from mtrl_jax.envs import labels, submit
from mtrl_jax.envs.answers import SUBMIT, answer_request, exact_score, field_reward
from mtrl_jax.envs.tools import Tool, as_tool
from mtrl_jax.errors import UserError, suggest
from mtrl_jax.records import Episode, Finding, Message, Task

SPLITS = ("train", "val", "test")

Script = Callable[[Task, random.Random], Any]
"""A scripted policy: yields tool calls, receives their results, and returns the answer."""


class NotRun(ValueError):
    """A check has kept a destructive tool from running."""


class World:
    """One episode's state. Subclass it when tools change something, or someone answers back.

    A new one is made for each episode, and closed however the episode ends. `rng` is seeded by the
    task, so that all attempts at a task meet the same world.
    """

    def __init__(self, task: Task) -> None:
        self.task = task
        self.rng = random.Random(derive_seed("world", task.id))

    def tools(self) -> Sequence[Tool | Callable[..., Any]]:
        return ()

    def first_message(self) -> Any:
        """What the user opens with. Override it where that is known only once the world is made."""
        return self.task.prompt

    def respond(self, text: str) -> Any:
        """The user's next message after a reply with no tool call, or None to end the episode."""
        return None

    def close(self) -> Any:
        return None


@dataclass(frozen=True, eq=False)
class Environment:
    """`tasks` is a list to be split, or a mapping of "train", "val" and "test" to lists.

    `reward(episode)` gives a number, one number per turn, a `Reward`, or None for no verdict.
    `score(episode)` gives a bool or a `Score`. For tasks with labels, both have defaults.
    `policies` are scripted; the first demonstrates for the warm start.
    """

    tasks: Sequence[Task | str] | Mapping[str, Sequence[Task | str]]
    tools: Sequence[Tool | Callable[..., Any]] = ()
    _: KW_ONLY
    instructions: str = ""
    reward: Callable[[Episode], Any] | None = None
    score: Callable[[Episode], Any] | None = None
    world: Callable[[Task], World] = World
    policies: Mapping[str, Script] = field(default_factory=dict)
    findings: Sequence[Finding] = ()
    input_columns: Sequence[str] = ()
    """What was noticed while loading, and the columns in an SOP folder's prompts."""
    answer_schemas: submit.FieldSchemas | None = None
    """Set by a job whose `answer_format` is `tool`."""
    runs_destructive_tools: bool = True
    """Cleared by `check`."""

    def __post_init__(self) -> None:
        if isinstance(self.tasks, Mapping):
            for name in self.tasks.keys() - set(SPLITS):
                raise UserError(f"Unknown split '{name}'. {suggest(name, SPLITS)}")
            tasks: Any = {name: _as_tasks(self.tasks.get(name, ())) for name in SPLITS}
        else:
            tasks = _as_tasks(self.tasks)
        object.__setattr__(self, "tasks", tasks)
        object.__setattr__(self, "tools", list(self.toolbox(World(Task(""))).values()))
        if not self.all_tasks:
            raise UserError("An environment needs at least one task.")
        if all(task.labels for task in self.all_tasks):
            object.__setattr__(self, "reward", self.reward or field_reward)
            object.__setattr__(self, "score", self.score or exact_score)
        self._review_labels()

    def _review_labels(self) -> None:
        lookalikes = labels.find_lookalikes(self.all_tasks)
        if lookalikes:
            parts: Any = self.tasks.values() if isinstance(self.tasks, Mapping) else [self.tasks]
            for part in parts:
                part[:] = [labels.mark_lookalikes(task, lookalikes) for task in part]
        # `replace` passes on the findings about the tasks and the scorer that it replaces.
        findings = [finding for finding in self.findings if finding.code != labels.FORMAT_CODE]
        if self.score is exact_score or self.reward is field_reward:
            findings += labels.format_findings(self.all_tasks, lookalikes)
        object.__setattr__(self, "findings", findings)

    @property
    def all_tasks(self) -> list[Task]:
        parts: Any = self.tasks.values() if isinstance(self.tasks, Mapping) else [self.tasks]
        return [task for part in parts for task in part]

    def submit_tool(self, task: Task, own_tools: Collection[str] = ()) -> Tool | None:
        """The tool that takes the task's answer. None with tags, or if its name is taken."""
        if self.answer_schemas is None or not task.labels or SUBMIT in own_tools:
            return None
        return submit.submit_tool(task.labels, self.answer_schemas)

    def opening(self, task: Task, own_tools: Collection[str] = ()) -> list[Message]:
        """The messages that an episode starts with."""
        request = answer_request(task.labels) if task.labels else ""
        request = submit.REQUEST if self.submit_tool(task, own_tools) else request
        system = "\n\n".join(part for part in (self.instructions.strip(), request) if part)
        own = [dict(m) for m in task.messages] or [{"role": "user", "content": task.prompt}]
        return [{"role": "system", "content": system}, *own] if system else own

    def toolbox(self, world: World) -> dict[str, Tool]:
        tools = [as_tool(tool) for tool in (*self.tools, *world.tools())]
        for name, count in Counter(tool.name for tool in tools).items():
            if count > 1:
                raise UserError(f"Two tools are named '{name}'. Rename one.")
        if not self.runs_destructive_tools:
            tools = [replace(tool, run=_refuse) if tool.is_destructive else tool for tool in tools]
        return {tool.name: tool for tool in tools}

    def split(
        self,
        seed: int = 0,
        val_fraction: float = 0.15,
        test_fraction: float = 0.15,
        method: str = "hash",
    ) -> dict[str, list[Task]]:
        """Train, val and test tasks, whatever order they came in. Equal ids stay together.

        By `hash`, a task's split follows from its own id, so other tasks cannot move it. By `rank`,
        the splits have exactly their fractions.
        """
        if isinstance(self.tasks, Mapping):
            return {name: _as_tasks(tasks) for name, tasks in self.tasks.items()}
        if val_fraction + test_fraction > 1:
            raise UserError("val_fraction and test_fraction add up to more than 1.")
        draws = {task.id: derive_seed("split", seed, task.id) / 2**63 for task in self.all_tasks}
        tasks = sorted(self.all_tasks, key=lambda task: draws[task.id])
        ids = list(dict.fromkeys(task.id for task in tasks))
        if method == "rank":
            test_end = round(len(ids) * test_fraction)
            val_end = test_end + round(len(ids) * val_fraction)
        else:
            test_end = sum(draw < test_fraction for draw in draws.values())
            val_end = sum(draw < test_fraction + val_fraction for draw in draws.values())
        sides = dict.fromkeys(ids[:val_end], "val") | dict.fromkeys(ids[:test_end], "test")
        return {name: [t for t in tasks if sides.get(t.id, "train") == name] for name in SPLITS}


async def _refuse(arguments: object) -> None:
    raise NotRun("This tool may destroy data, so a check does not run it.")


def _as_tasks(tasks: Iterable[Any]) -> list[Task]:
    if isinstance(tasks, str) or not isinstance(tasks, Iterable):
        raise UserError(f"tasks should be a list, not a {type(tasks).__name__}.")
    checked = []
    for index, task in enumerate(tasks):
        task = Task(task) if isinstance(task, str) else task
        if not isinstance(task, Task) or not isinstance(task.prompt, str):
            raise UserError(f"Task {index} should be a string, or a Task whose prompt is one.")
        if not isinstance(task.labels, Mapping):
            raise UserError(f"Task {index}: labels should be a mapping, such as {{'answer': 4}}.")
        named = task.id != ""
        checked.append(replace(task, id=str(task.id) if named else f"{derive_seed(task.prompt):x}"))
    return checked
