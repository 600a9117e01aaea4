"""Why groups give nothing to learn from, read from their episodes."""

from collections.abc import Sequence
from statistics import mode

from mtrl_jax.chat.messages import INVALID_CALL
from mtrl_jax.diagnostics import metrics
from mtrl_jax.diagnostics.transcripts import brief_transcript
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Episode, Group, is_flat


def explain(recipe: Recipe, groups: Sequence[Group]) -> str:
    """The cause, what to change, and one episode that shows it. Empty if no episode failed."""
    judged = [[episode for episode in group if episode.reward] for group in groups]
    stuck = [group for group in judged if is_flat(group)] or judged
    failures = [e for e in metrics.flatten(stuck) if e.turns and not metrics.succeeded(recipe, e)]
    if not failures:
        return ""
    cause, episode = _cause(recipe, stuck, failures)
    earned = episode.reward.total if episode.reward else 0
    heading = f"One such episode, on task {episode.task.id}, with reward {earned:g}:"
    return "\n".join(
        [cause, heading, *(f"  {line}" for line in brief_transcript(episode.messages))]
    )


def _cause(
    recipe: Recipe, groups: Sequence[Group], failures: Sequence[Episode]
) -> tuple[str, Episode]:
    """The first cause that half of the failures show."""
    unanswered = [e for e in failures if e.score and not e.score.completed]
    by_tags = recipe.answer_format != "tool" and failures[0].task.labels and not recipe.agent
    # A reward that is the same on every task is at fault even where no one task has both kinds.
    everything = metrics.flatten(groups)
    causes = {
        "Right and wrong episodes earn the same. Make the reward tell them apart.": [
            episode
            for group in ([everything] if is_flat(everything) else groups)
            if is_flat(group) and any(metrics.succeeded(recipe, other) for other in group)
            for episode in group
            if not metrics.succeeded(recipe, episode)
        ],
        "Every tool call fails. Fix the tool, or describe its arguments in its docstring.": [
            e for e in failures if _errors_of_calls(e) == {True}
        ],
        "The context fills up. Raise max_sequence_length, or shorten the tools' results.": [
            e for e in failures if e.ending == "context_full"
        ],
        "The model never answers in <final_output> tags. Use a model that knows tools with "
        "answer_format=tool, or teach the format with a warm start.": [
            e for e in unanswered if by_tags and not e.tool_results
        ],
        f"Replies are cut off. Raise sampling_max_tokens ({recipe.sampling_max_tokens}), or if "
        "they ramble, teach the format with a warm start.": [
            e for e in failures if any(turn.truncated for turn in e.turns)
        ],
        "The model writes no valid tool call. Use one that knows tools, or a warm start.": [
            e for e in failures if {r.name for r in e.tool_results} == {INVALID_CALL}
        ],
        f"Episodes run out of turns. Unless they loop, raise max_turns ({recipe.max_turns}).": [
            e for e in failures if e.ending == "turn_cap"
        ],
        "Episodes end at a failed or repeated call. Raise group_size, so that some find the next "
        f"step, or max_wasted_calls ({recipe.max_wasted_calls}).": [
            e for e in failures if e.ending == "wasted_calls"
        ],
        "The model gives no answer that can be scored. "
        + ("Set answer_format=tool" if by_tags else "Use a larger model")
        + ", or teach the format with a warm start.": unanswered,
        "Tasks with different labels all get one answer. "
        + _how_to_vary_answers(recipe, failures): _with_one_answer(failures),
    }
    for cause, showing in causes.items():
        if len(showing) >= len(failures) / 2:
            return cause, showing[0]
    return (
        "The model never tries what would succeed. Pay for the lookups with required_steps, make "
        "the instructions plainer, raise group_size, or use a warm start or a larger model.",
        failures[0],
    )


def _with_one_answer(failures: Sequence[Episode]) -> list[Episode]:
    """Those that give the commonest answer, if they give it to tasks with different labels."""
    commonest = mode(episode.final_text for episode in failures)
    giving = [episode for episode in failures if episode.final_text == commonest]
    return giving if any(e.task.labels != giving[0].task.labels for e in giving) else []


def _how_to_vary_answers(recipe: Recipe, failures: Sequence[Episode]) -> str:
    target, earned = recipe.exploration_target, [e.reward.total for e in failures if e.reward]
    if target is not None and target > max(earned):
        return "Exploration has not yet changed that. Demonstrate every label in a warm start."
    bonus = "" if recipe.exploration_coef else "an exploration_coef such as 2, and with "
    return f"Start again with {bonus}exploration_target at the reward of a success."


def _errors_of_calls(episode: Episode) -> set[bool]:
    """Text that is no call at all says nothing about a tool."""
    return {r.is_error for r in episode.tool_results if not r.is_final and r.name != INVALID_CALL}
