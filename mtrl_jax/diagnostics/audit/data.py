"""Checks that need only the tasks: leaks, overlaps, and what can be scored without tools."""

import difflib
import random
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mtrl_jax.diagnostics.audit import predictor
from mtrl_jax.diagnostics.audit.wording import rare_words, words
from mtrl_jax.envs.environment import SPLITS, Environment, World
from mtrl_jax.envs.identity import has_own_id
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.envs.values import canonical, spelling, to_json
from mtrl_jax.records import Finding, Task

MAX_COMPARED_TASKS = 2000
NO_TOOLS_MARGIN = 0.2
SKEWED = 0.9
REPEATED_OPENINGS = 0.2


class Giveaway(NamedTuple):
    field: str
    tasks: list[Task]
    share: float
    is_closed: bool
    """Whether the field has a few choices."""
    is_named: bool
    """Whether the label follows its field's name, or a word such as "answer"."""


def commonest_labels(tasks: Sequence[Task]) -> tuple[Mapping[str, Any], float]:
    """The best constant answer, and the share of tasks that it solves."""
    answers = [spelling(task.labels) for task in tasks]
    ((best, count),) = Counter(answers).most_common(1)
    return tasks[answers.index(best)].labels, count / len(tasks)


def leaks(mixture: Mixture) -> Iterator[Finding]:
    """What would make any score meaningless. It calls no tool, so training checks it too."""
    for name, part in mixture.parts.items():
        splits = {split: [t for t in mixture.tasks(split) if t.env == name] for split in SPLITS}
        yield from list(_split_overlap(part, splits)) or _near_duplicates(splits)
        yield from _labels_in_prompts(part, _sample([t for t in part.all_tasks if t.labels]))


def predict_without_tools(tasks: Sequence[Task]) -> tuple[float, str]:
    """The success of the better of two classifiers of prompts, and the cue if it has one."""
    tasks = _sample(tasks)
    seen = [task.prompt for task in tasks], [spelling(task.labels) for task in tasks]
    return max((predictor.nearest_neighbours(*seen), ""), predictor.decision_tree(*seen))


def tools_not_needed(constant: float, predicted: float, cue: str) -> Iterator[Finding]:
    if predicted - constant >= min(NO_TOOLS_MARGIN, max(0.8 * (1 - constant), 0.05)):
        yield Finding(
            "warning",
            "no_tools_needed",
            f"The prompts alone predict {predicted:.0%} of the answers, against {constant:.0%} for "
            f"a constant{cue and f', above all by {cue}'}. A policy can score that much without a "
            "tool: judge it against this figure, or take the telling inputs out of the prompt.",
        )


def label_findings(tasks: Sequence[Task], constant: float) -> Iterator[Finding]:
    if constant >= SKEWED and len(tasks) >= 20:
        yield Finding(
            "warning",
            "skewed_labels",
            f"{constant:.0%} of the tasks have one answer, so a policy that always gives it looks "
            "solved. Add tasks with the other answers.",
        )
    for field in dict.fromkeys(name for task in tasks for name in task.labels):
        labels = [(t, t.labels[field]) for t in tasks if isinstance(t.labels.get(field), str)]
        counts = Counter(label.strip().casefold() for _, label in labels)
        for rare in counts if len(counts) <= 2 * predictor.MAX_CHOICES else ():
            # Labels that differ in a digit, or by a negation, are different on purpose.
            common = [
                other
                for other, count in counts.items()
                if count >= 4 * counts[rare]
                and re.findall(r"\d+", other) == re.findall(r"\d+", rare)
                if not (rare.endswith(other) or other.endswith(rare))
            ]
            if near := difflib.get_close_matches(rare, common, 1, 0.8):
                task, label = next(pair for pair in labels if pair[1].strip().casefold() == rare)
                yield Finding(
                    "warning",
                    "stray_label",
                    f"The {field} '{label}' is on {counts[rare]} tasks, such as {task.id}, beside "
                    f"'{near[0]}' on {counts[near[0]]}. If they mean the same, spell them alike.",
                )


def giveaways(tasks: Sequence[Task], texts: Sequence[str]) -> Iterator[Giveaway]:
    """The fields whose label can be copied from each task's text, with no choice to make."""
    spelled = [words(text[: predictor.MAX_CHARACTERS].replace("_", " ")) for text in texts]
    for field in dict.fromkeys(name for task in tasks for name in task.labels):
        own = [
            (task, text, _spelled(task.labels[field]))
            for task, text in zip(tasks, spelled, strict=True)
            if canonical(task.labels.get(field)) is not None
        ]
        choices = {label for _, _, label in own}
        is_closed = len(choices) <= min(predictor.MAX_CHOICES, len(own) / 2)
        # "Parcel 17 is late" names the parcel too, so an open field's own name proves nothing.
        names = {"answer", "label", "expected", "correct", *(_spelled(field) if is_closed else ())}
        found, misled = [], 0
        for task, text, label in own if len(choices) > 1 else ():
            mentions = _contexts(text, label)
            rivals = [r for r in choices if is_closed and not _contexts(label, r)]
            # A list of the choices is no leak, unless it names the right one once more.
            second, first = sorted([0, 0, *(len(_contexts(text, r)) for r in rivals)])[-2:]
            if len(mentions) > first:
                found.append((task, mentions, any(names & {*before} for before in mentions)))
            misled += first > max(second, len(mentions))
        # In "which is larger, 12 or 31?" the label stands in either place.
        places = Counter(before[-1:] for _, mentions, _ in found for before in {*mentions})
        count = len(found) if is_closed else min(len(found), max(places.values(), default=0))
        # Short numbers, true and false turn up in text for many innocent reasons.
        is_plain = all(re.fullmatch(r"true|false|yes|no|[\d.-]{1,4}", "".join(c)) for c in choices)
        enough = (0.8 if is_plain or not is_closed else 0.2) * len(own)
        if count >= max(enough, 2, 9 * misled):
            is_named = sum(named for _, _, named in found) >= len(found) / 2
            yield Giveaway(
                field, [task for task, _, _ in found], count / len(own), is_closed, is_named
            )


def _labels_in_prompts(environment: Environment, tasks: Sequence[Task]) -> Iterator[Finding]:
    # Without tools, copying from the prompt can be the very task.
    has_tools = bool(environment.tools) or environment.world is not World
    for field, leaky, share, is_closed, is_named in giveaways(tasks, [t.prompt for t in tasks]):
        if not (has_tools or is_closed or is_named):
            continue
        yield Finding(
            "error" if share >= 0.8 and (has_tools or is_named) else "warning",
            "label_in_prompt",
            f"The label '{field}' stands in the prompt of {len(leaky)} of {len(tasks)} tasks, such "
            f"as '{leaky[0].labels[field]}' in task {leaky[0].id}. A policy can copy it. Unless "
            "that is the task, take it out of the prompt.",
        )


def _split_overlap(
    environment: Environment, splits: Mapping[str, Sequence[Task]]
) -> Iterator[Finding]:
    homes: dict[Hashable, str] = {}
    shared = []
    for split, tasks in splits.items():
        for task in tasks:
            # A world is seeded by the task's id, and an agent can read its data.
            is_named = has_own_id(task)
            is_seeded = (
                is_named and environment.world is not World and not environment.input_columns
            )
            rest = task.labels or (task.data if is_named else {})
            content = words(task.prompt), canonical(rest), is_seeded and task.id
            if others := {homes.setdefault(key, split) for key in (task.id, content)} - {split}:
                shared.append(f"task {task.id} is in {min(others)} and {split}")
    if shared:
        yield Finding(
            "error",
            "split_overlap",
            f"{len(shared)} held-out tasks are also in another split, but for case, spacing or "
            f"punctuation at most ({shared[0]}), so their score measures memory. Remove the "
            "copies, or give them one id.",
        )


def _near_duplicates(splits: Mapping[str, Sequence[Task]]) -> Iterator[Finding]:
    """Tasks that were reworded before they were split share all their telling words."""
    tasks, trained = [task for own in splits.values() for task in own], len(splits["train"])
    keys = [(rare, canonical(t.labels)) for t, rare in zip(tasks, rare_words(tasks), strict=True)]
    seen = {key: task for key, task in zip(keys, splits["train"], strict=False) if len(key[0]) > 2}
    pairs = [
        (seen[k], t) for k, t in zip(keys[trained:], tasks[trained:], strict=True) if k in seen
    ]
    pairs = [pair for pair in pairs if pair[0].prompt != pair[1].prompt]
    if pairs and len(pairs) >= 0.1 * (len(tasks) - trained):
        first, second = (task.prompt[:120] for task in pairs[0])
        yield Finding(
            "warning",
            "near_duplicates",
            f"{len(pairs)} held-out tasks seem to be training tasks in other words, such as "
            f"{second!r} and {first!r}. Give a task's variants one id, which keeps them together.",
        )


def repeated_openings(trained: Mapping[str, str], held_out: Mapping[str, str]) -> Iterator[Finding]:
    """Each mapping has a world's first message by task id."""
    distinct = {*trained.values(), *held_out.values()}
    if len(distinct) == 1:
        return  # as in a guessing game, whose puzzle is hidden
    trained_ids = {opening: task_id for task_id, opening in trained.items()}
    repeats = [
        task_id
        for task_id, opening in held_out.items()
        if opening in trained_ids and task_id not in trained  # a shared id is `split_overlap`
    ]
    if repeats and len(repeats) >= REPEATED_OPENINGS * len(held_out):
        yield Finding(
            "warning",
            "repeated_openings",
            f"{len(repeats)} of {len(held_out)} held-out tasks open exactly as a training task "
            f"does, such as {repeats[0]} and {trained_ids[held_out[repeats[0]]]}, and "
            f"{len(trained) + len(held_out)} tasks have {len(distinct)} openings. Unless they "
            "differ in what the world hides, their score measures memory. Give each split its own "
            "puzzles.",
        )


def example_mismatch(environment: Environment, fields: Sequence[str]) -> Iterator[Finding]:
    """Examples are often not quite JSON, so their keys are found by their look."""
    tagged = r"<(\w*(?:final|output|answer|response|decision)\w*)>((?:(?!<\1>).){1,5000}?)</\1>"
    for tag, body in re.findall(tagged, environment.instructions, re.I | re.S):
        keys = list(dict.fromkeys(re.findall(r"""["']([^"'\n]{1,80})["']\s*:""", body)))
        if tag != "final_output" or set(keys) != set(fields):
            yield Finding(
                "warning",
                "example_mismatch",
                f"The procedure shows an answer in <{tag}> with {', '.join(keys) or 'no fields'}, "
                f"but answers are read from <final_output> with {', '.join(fields)}. The prompt "
                "ends by asking for the right form; correct the example so that they agree.",
            )
            return


def _sample(tasks: Sequence[Task]) -> list[Task]:
    return random.Random(0).sample(tasks, min(len(tasks), MAX_COMPARED_TASKS))


def _contexts(text: Sequence[str], label: Sequence[str]) -> list[tuple[str, ...]]:
    """The words that stand before each mention of the label."""
    size = len(label)
    starts = (i for i, word in enumerate(text) if word == label[0] and text[i : i + size] == label)
    return [tuple(text[max(start - 3, 0) : start]) for start in starts]


def _spelled(label: Any) -> tuple[str, ...]:
    return words(str(to_json(label)).replace("_", " "))
