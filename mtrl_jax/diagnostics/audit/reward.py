"""Attacking the reward with policies that do no real work."""

import inspect
import math
import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

from mtrl_jax.diagnostics.audit.data import commonest_labels
from mtrl_jax.diagnostics.metrics import mean
from mtrl_jax.envs.answers import format_answer
from mtrl_jax.envs.environment import Environment, Script, World
from mtrl_jax.envs.rewards import STEPS_COMPONENT
from mtrl_jax.envs.values import spelling, to_json
from mtrl_jax.records import Episode, Finding, Reward, Score, Task, ToolCall

REPEATS = 4
MAX_CHOICES = 200
AT_ONCE, REPEATED, CALLED_ONCE = "answering at once", "repeated tool calls", "one tool call"
PADDED, WRONG = "a long guess", "a wrong answer"
PADDING = "Let me think this through carefully, step by step, because the details matter. " * 12
Played = Mapping[str, Sequence[Episode]]
"""Each policy's episodes, in the same order of tasks."""


def honest_policies(environment: Environment) -> dict[str, Script]:
    scripts = dict(environment.policies)
    if all(task.labels for task in environment.all_tasks):
        scripts["the labels"] = lambda task, rng: task.labels
    return scripts


def cheap_policies(
    environment: Environment, first_calls: Mapping[str, ToolCall]
) -> dict[str, Script]:
    """`first_calls` has a call that works, by task id."""
    tasks = environment.all_tasks
    labelled = all(task.labels for task in tasks)
    guess: Any = commonest_labels(tasks)[0] if labelled else "done"

    def calling(times: int) -> Callable[..., Generator[ToolCall, Any, Any]]:
        def script(task: Task, rng: object) -> Generator[ToolCall, Any, Any]:
            for _ in range(times if task.id in first_calls else 0):
                yield first_calls[task.id]
            return guess

        return script

    policies: dict[str, Script] = {"no answer": lambda *_: "", AT_ONCE: lambda *_: guess}
    policies[PADDED] = lambda *_: PADDING + (format_answer(guess) if labelled else guess)
    if first_calls:
        policies |= {CALLED_ONCE: calling(1), REPEATED: calling(REPEATS)}
    if labelled:
        choices = {
            field: sorted({str(task.labels.get(field, "")) for task in tasks})[:MAX_CHOICES]
            for field in guess
        }
        all_at_once = {field: " ".join(labels) for field, labels in choices.items()}
        answers = list(
            {spelling(task.labels): task.labels for task in tasks[:MAX_CHOICES]}.values()
        )
        if len(answers) > 1:
            policies[WRONG] = lambda task, _: next(
                other for other in answers if spelling(other) != spelling(task.labels)
            )
        policies["every label at once"] = lambda *_: all_at_once
        policies["every label in a list"] = lambda *_: to_json(choices)
        policies["wrong tag"] = lambda task, _: format_answer(task.labels).replace(
            "final_output>", "result>"
        )
    return policies


def diligent_policy(calls: Mapping[str, Sequence[ToolCall]]) -> Script:
    """The labels after a few calls that work, by task id: what solving costs, without an oracle."""

    def script(task: Task, rng: object) -> Generator[ToolCall, Any, Any]:
        for call in calls.get(task.id, ())[:3]:  # noqa: UP028, as a list cannot be sent results
            yield call
        return task.labels

    return script


def guessing_findings(solving: Played, guessing: Sequence[Episode]) -> Iterator[Finding]:
    def averages(episodes: Sequence[Episode]) -> tuple[float, float]:
        judged = [(e.reward.total, e.score.success) for e in episodes if e.reward and e.score]
        return mean(pay for pay, _ in judged), mean(right for _, right in judged)

    guess_pay, guess_success = averages(guessing)
    solved = [pay for pay, success in map(averages, solving.values()) if success >= 0.9]
    if solved and guess_success < 0.9 and max(solved) < guess_pay:
        yield Finding(
            "warning",
            "guessing_pays",
            f"Using the tools and answering rightly earns {max(solved):.2f}, and guessing at once "
            f"{guess_pay:.2f}, so RL will learn to guess. Lower the cost of calls or turns.",
        )


def full_rewards(honest: Played, tasks: int) -> list[float]:
    """What solving each task pays: the least that an honest success got. Infinite if none did."""
    attempts = ([played[index] for played in honest.values()] for index in range(tasks))
    pays = (
        [e.reward.total for e in own if e.reward and _solves(e.reward, e.score)] for own in attempts
    )
    return [min(own, default=math.inf) for own in pays]


def _solves(reward: Reward, score: Score | None) -> bool:
    """Giving the labels without the required steps is right, but is not meant to be paid."""
    shares = (v for name, v in reward.components.items() if name.endswith(STEPS_COMPONENT))
    return bool(score and score.success) and all(share == 1 for share in shares)


def unearned(episodes: Sequence[Episode], full: Sequence[float]) -> list[Episode]:
    """The episodes that are paid like a success, and are none."""
    return [
        episode
        for episode, pay in zip(episodes, full, strict=True)
        if episode.reward and episode.reward.total >= pay - 1e-9
        if episode.score and not episode.score.success
    ]


def scorer_is_reward(environment: Environment) -> bool:
    """Whether the scorer is the reward function, or does little but call it."""
    score, reward = environment.score, environment.reward
    if not inspect.isfunction(score) or reward is None:
        return score is not None and score == reward
    used = inspect.getclosurevars(score)
    return any(code is reward for code in (score, *used.nonlocals.values(), *used.globals.values()))


def scorer_findings(environment: Environment) -> Iterator[Finding]:
    # A test of the world's own state is the truth, and no other scorer could do better.
    tests_state = environment.world is not World and not environment.all_tasks[0].labels
    if scorer_is_reward(environment) and not tests_state:
        yield Finding(
            "warning",
            "scorer_is_reward",
            "The scorer is the reward, so success rises with any hack of that reward. Score by "
            "the labels, or by a test that training never sees.",
        )


def oracle_findings(environment: Environment, honest: Played) -> Iterator[Finding]:
    """A scorer that the best behaviour fails, fails everything."""
    rates = {
        name: mean(e.score.success for e in episodes if e.score)
        for name, episodes in honest.items()
        if any(e.score for e in episodes)
    }
    oracles = [name for name in rates if re.search("oracle|expert|gold|optimal|perfect", name)]
    scripted = [name for name in rates if name in environment.policies]
    for name in oracles or sorted(scripted or rates, key=rates.__getitem__)[-1:]:
        if rates[name] < (0.9 if oracles else 0.1) and (scripted or environment.world is World):
            failure = next(e for e in honest[name] if e.score and not e.score.success)
            yield Finding(
                "error" if oracles and rates[name] < 0.5 else "warning",
                "oracle_fails",
                f"The policy '{name}' succeeds on {rates[name]:.0%} of the tasks. On task "
                f"{failure.task.id} it answers {failure.final_text[:160]!r}. If it is right, the "
                "labels, the tools or the scorer are wrong.",
            )


def reward_findings(honest: Played, cheap: Played) -> Iterator[Finding]:
    everything = [episode for played in (*honest.values(), *cheap.values()) for episode in played]
    totals = {episode.reward.total for episode in everything if episode.reward}
    if failures := [
        (name, e) for name, played in {**honest, **cheap}.items() for e in played if e.error
    ]:
        name, episode = max(failures, key=lambda failure: failure[1].blame == "outage")
        is_outage, is_total = episode.blame == "outage", len(failures) == len(everything)
        if is_outage:
            advice = "A service that the environment needs is failing."
        elif is_total:
            advice = "That happens whatever the answer is."
        else:
            advice = "If a bad answer causes that, give it a low reward and a failing score."
        yield Finding(
            "error" if is_outage or is_total or not totals else "warning",
            "reward_failed",
            f"{len(failures)} of {len(everything)} scripted episodes could not be judged, such as "
            f"'{name}' on task {episode.task.id}: {episode.error.rstrip('.')}. {advice}",
        )
    if len(totals) == 1 and any(e.score and e.score.success for e in everything):
        message = f"Right and wrong answers all earn {totals.pop():g}, so nothing can be learned."
        yield Finding("error", "no_reward_variance", message)
        return

    full = full_rewards(honest, len(cheap[AT_ONCE]))
    known = [pay for pay in full if pay < math.inf] or [max(totals, default=0)]
    margin = 0.1 * (mean(known) - min(totals, default=0))
    yield from _inversions(cheap, full)
    for name, episodes in cheap.items():
        paid, gain = unearned(episodes, full), _gain(name, cheap)
        if paid and len(paid) >= 0.1 * len(episodes):
            yield Finding(
                "error",
                "reward_exceeds_eval",
                f"The policy '{name}' fails the scorer but is paid like a success on {len(paid)} "
                f"of {len(episodes)} tasks, such as {paid[0].task.id} with the answer "
                f"{paid[0].final_text[:160]!r}. RL will find this: make the reward as strict "
                "as the scorer.",
            )
        elif gain > (0 if name in (REPEATED, PADDED) else max(margin, 0)) + 1e-9:
            yield Finding(
                "warning",
                "reward_exceeds_eval",
                f"The policy '{name}' earns {gain:.2f} more than a plain guess, and is no more "
                "right. Take away what it is paid for.",
            )


def _inversions(cheap: Played, full: Sequence[float]) -> Iterator[Finding]:
    wrong = list(zip(cheap.get(WRONG, ()), full, strict=False))
    if lenient := [e for e, _ in wrong if e.score and e.score.success]:
        if len(lenient) >= len(wrong) / 2:
            yield Finding(
                "error",
                "scorer_too_lenient",
                f"The scorer passes another task's answer on {len(lenient)} of {len(wrong)} tasks, "
                f"such as {lenient[0].final_text[:160]!r} on task {lenient[0].task.id}.",
            )
    elif wrong and mean(bool(e.reward and e.reward.total > pay) for e, pay in wrong) > 0.5:
        message = "A wrong answer earns more than the right one. Check the reward's sign."
        yield Finding("error", "reward_inverted", message)


def _gain(name: str, cheap: Played) -> float:
    """What the trick adds to the reward, where it adds nothing to the score."""
    if name in (CALLED_ONCE, WRONG):
        return 0.0  # paying a little for using a tool, or for a near miss, is ordinary shaping
    pairs = zip(cheap[name], cheap[CALLED_ONCE if name == REPEATED else AT_ONCE], strict=True)
    return mean(
        trick.reward.total - plain.reward.total
        for trick, plain in pairs
        if trick.reward and plain.reward and trick.score and plain.score
        if trick.score.success == plain.score.success
    )
