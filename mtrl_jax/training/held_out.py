"""Keeping what a run trained on from ever counting as held out."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from mtrl_jax.envs.environment import SPLITS
from mtrl_jax.envs.identity import Identity, has_own_id, identity_of, question_of, text_hash
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.errors import UserError
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Task
from mtrl_jax.runs.folder import RunFolder
from mtrl_jax.training import old_task_records
from mtrl_jax.training.task_record import Record, same_source, source_names, splits_alike


def stored_record(
    run: RunFolder, recipe: Recipe, mixture: Mixture, resumes: bool = False
) -> Record:
    """The run's record, checked against the tasks that `recipe` now gives as `mixture`."""
    record, saved = read_record(run, mixture), run.recipe()
    record = record or old_task_records.from_format_1(run, recipe, mixture)
    if source_names(saved) != source_names(recipe):
        return record
    # Two environments that were passed from Python may be different ones.
    is_same_source = resumes or same_source(saved, recipe)
    tasks = mixture.tasks("all")
    if is_same_source:
        record = _with_present_prompts(record, tasks)
    known = {entry.prompt for listed in record.values() for entry in listed}
    present = {text_hash(task.prompt) for task in tasks}
    gone = sum(entry.prompt not in present for entry in record["train"])
    held_out = tasks[len(mixture.tasks("train")) :]
    new = sum(not has_own_id(task) and text_hash(task.prompt) not in known for task in held_out)
    if gone and new:
        problem = (
            f"{gone} tasks that {run.path} trained on are gone, and {new} held-out tasks are new, "
            "so they may be the same tasks in other words."
        )
        if is_same_source:
            raise UserError(
                f"{problem} Restore the former prompts, or put tasks that are really new in a file "
                "of their own. A task with an id is known by it when its prompt is edited."
            )
        logging.getLogger(__name__).warning(problem)
    return record


def read_record(run: RunFolder, mixture: Mixture) -> Record:
    """Empty for a run of format 1."""
    stored = run.task_record()
    if "splits" in stored:
        splits = stored["splits"].items()
        record = {name: list(map(Identity._make, listed)) for name, listed in splits}
    else:
        record = old_task_records.from_format_2(stored, mixture) if stored else {}
    return old_task_records.with_tasks_matched(record, mixture)


def keep_apart_from(run: RunFolder, recipe: Recipe, mixture: Mixture) -> int:
    """For a job that plays a run's policy. Returns how many held-out tasks were dropped."""
    record = stored_record(run, recipe, mixture)
    return keep_apart(mixture, record, same_split=splits_alike(run.recipe(), recipe))


def keep_apart(mixture: Mixture, record: Record, same_split: bool = False) -> int:
    """Take what the record's run saw out of the held-out splits. Returns how many were dropped.

    With `same_split`, each task that it knows goes back to the place that it had.
    """
    tasks = mixture.tasks("all")
    entries = [entry for listed in record.values() for entry in listed]
    shared = _shared_prompts(entries) | _shared_prompts(map(identity_of, tasks))
    places: dict[Hashable, tuple[int, int]] = {}
    for name in ("taught", *SPLITS):
        for index, entry in enumerate(record.get(name, ())):
            place = (SPLITS.index(name), index) if name in SPLITS else (0, -1)
            # An environment that the mixture lacks may be in it under another name.
            env = entry.env if entry.env in mixture.parts else ""
            places.setdefault(entry._replace(env=env), place)
            if entry.prompt not in shared:
                places.setdefault(entry.prompt, place)
    sides = [side for side, split in enumerate(SPLITS) for _ in mixture.tasks(split)]
    arranged: list[tuple[int, int, Task]] = []
    for number, task in enumerate(tasks):
        found = [places[name] for name in _names_of(task) if name in places]
        side, index = min(found, key=lambda place: place[0], default=(len(SPLITS), -1))
        if same_split and index >= 0 and mixture.is_split_by_seed(task):
            arranged.append((side, index, task))
        elif side >= sides[number]:
            arranged.append((sides[number], len(entries) + number, task))
    arranged.sort(key=lambda placed: placed[:2])
    mixture.rearrange({s: [t for i, _, t in arranged if SPLITS[i] == s] for s in SPLITS})
    return len(tasks) - len(arranged)


def _names_of(task: Task) -> Iterator[Hashable]:
    """Its identity, also without its environment; its prompt; and a demonstration of it."""
    yield (identity := identity_of(task))
    yield identity._replace(env="")
    yield identity.prompt
    yield Identity("", "", text_hash(question_of(task).strip()))


def _shared_prompts(identities: Iterable[Identity]) -> set[str]:
    """A prompt that opens several tasks, such as seeded worlds, names none of them."""
    owners = defaultdict(set)
    for identity in identities:
        if identity.id:
            owners[identity.prompt].add(identity)
    return {prompt for prompt, tasks in owners.items() if len(tasks) > 1}


def _with_present_prompts(record: Record, tasks: Iterable[Task]) -> Record:
    """In the run's own source, a task that is gone and whose id remains was only reworded."""
    known = {entry for listed in record.values() for entry in listed}
    present, new_by_id = set(map(identity_of, tasks)), defaultdict(list)
    for identity in sorted(present - known):
        new_by_id[identity[:2]].append(identity)
    updated: Record = {name: [] for name in record}
    for name, listed in record.items():
        for entry in listed:
            reworded = [] if entry in present else new_by_id[entry[:2]]
            updated[name] += reworded or [entry]
    return updated
