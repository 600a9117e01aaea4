"""A run's record of its tasks, which keeps what it trained on from ever counting as held out."""

from collections.abc import Iterable, Sequence
from itertools import islice

from mtrl_jax.envs.builtin import BUILT_IN
from mtrl_jax.envs.environment import SPLITS
from mtrl_jax.envs.fingerprints import Fingerprint, fingerprints, has_own_id, text_hash
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.errors import UserError
from mtrl_jax.io.user_code import PYTHON_OBJECT
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Task
from mtrl_jax.runs.folder import RunFolder
from mtrl_jax.training.conversation_files import Conversation

Record = dict[str, list[Fingerprint]]
"""The tasks of each split, in order. Under `taught` are those trained on that are in none."""
_SPLIT_KEYS = ("split_seed", "val_fraction", "test_fraction")


def record_of(mixture: Mixture) -> Record:
    prints = iter(fingerprints(mixture.tasks("all")))
    return {split: list(islice(prints, len(mixture.tasks(split)))) for split in SPLITS}


def merged(earlier: Record, present: Record) -> Record:
    """The present splits, without forgetting anything that was trained on."""
    kept = {own for fingerprint in present["train"] for own in fingerprint}
    taught = {tuple(f): f for f in (*earlier.get("train", ()), *earlier.get("taught", ()))}
    return present | {"taught": [f for f in taught.values() if {*f} - kept]}


def prompts_of(conversations: Sequence[Conversation]) -> list[Fingerprint]:
    asked = ([m["content"] for m in c.messages if m["role"] == "user"] for c in conversations)
    return [[text_hash(texts[0])] for texts in asked if texts]


def stored_record(run: RunFolder, recipe: Recipe, mixture: Mixture) -> Record:
    """The run's record, checked against the tasks that `recipe` now gives as `mixture`."""
    saved = run.recipe()
    record = run.task_record() or _recover(run, saved, recipe, mixture)
    if not _same_source(saved, recipe):
        return record
    known = {own for listed in record.values() for fingerprint in listed for own in fingerprint}
    present = fingerprints(tasks := mixture.tasks("all"))
    seen = {own for fingerprint in present for own in fingerprint}
    gone = sum(seen.isdisjoint(fingerprint) for fingerprint in record["train"])
    pairs = list(zip(tasks, present, strict=True))[len(mixture.tasks("train")) :]
    if gone and (new := sum(known.isdisjoint(own) and not has_own_id(t) for t, own in pairs)):
        raise UserError(
            f"{gone} tasks that {run.path} trained on are gone, and {new} held-out tasks are new, "
            "so they may be the same tasks in other words. Restore the former prompts, or put "
            "tasks that are really new in a file of their own."
        )
    return record


def keep_apart(mixture: Mixture, record: Record, same_split: bool) -> int:
    """Take what the record's run saw out of the held-out splits. Returns how many were dropped.

    With `same_split`, each task that it knows goes back to the place that it had.
    """
    places: dict[str, tuple[int, int]] = {}
    for name in ("taught", *SPLITS):
        side = SPLITS.index(name) if name in SPLITS else 0
        for index, fingerprint in enumerate(record.get(name, ())):
            for part in fingerprint:
                places.setdefault(part, (side, index if name in SPLITS else -1))
    sides = [side for side, split in enumerate(SPLITS) for _ in mixture.tasks(split)]
    tasks, dropped = mixture.tasks("all"), 0
    arranged: list[tuple[int, int, Task]] = []
    for number, (task, own) in enumerate(zip(tasks, fingerprints(tasks), strict=True)):
        found = [places[part] for part in own if part in places]
        side, index = min(found, key=lambda place: place[0], default=(len(SPLITS), -1))
        if same_split and index >= 0 and mixture.is_split_by_seed(task):
            arranged.append((side, index, task))
        elif side < sides[number]:
            dropped += 1
        else:
            arranged.append((sides[number], len(tasks) + number, task))
    arranged.sort(key=lambda placed: placed[:2])
    mixture.rearrange({s: [t for i, _, t in arranged if SPLITS[i] == s] for s in SPLITS})
    return dropped


def splits_alike(first: Recipe, second: Recipe) -> bool:
    return all(getattr(first, key) == getattr(second, key) for key in _SPLIT_KEYS)


def _recover(run: RunFolder, saved: Recipe, recipe: Recipe, mixture: Mixture) -> Record:
    """For a run of format 1, which stored no record: from what its episodes prove."""
    steps = [row["step"] for row in run.metrics()]
    validated, first = _tasks(run, "val", 0), _tasks(run, "train", 1)
    if _same_source(saved, recipe) and all(name in BUILT_IN for name in _names(saved)):
        return record_of(Mixture.of_prompts(saved))
    if splits_alike(saved, recipe) and (first or validated) and mixture.tasks("train"):
        # The first draws depend on the whole training split, so they prove it unchanged.
        drawn = _ids(islice(mixture.draws(saved.seed, "train"), saved.global_batch_size))
        held_out = _ids(mixture.tasks("val")[: saved.max_eval_tasks])
        if (not first or drawn <= _ids(first)) and (not validated or held_out == _ids(validated)):
            return record_of(mixture)
    by_step = [_tasks(run, "train", step) for step in range(1, max(steps, default=0) + 1)]
    trained = list({task.id: task for tasks in by_step for task in tasks}.values())
    prints = fingerprints([*trained, *validated])
    record = {"train": prints[: len(trained)], "val": prints[len(trained) :], "test": []}
    was_taught = saved.warm_start_demonstrations or saved.warm_start_from
    present = {own for fingerprint in fingerprints(mixture.tasks("all")) for own in fingerprint}
    is_related = _same_source(saved, recipe) or not present.isdisjoint(o for f in prints for o in f)
    if steps and is_related and (was_taught or not all(by_step)):
        raise UserError(
            f"{run.path} stored no list of its tasks, and its episodes do not show that they are "
            "split as they were, so none is known to be held out. Use the tasks and the split_seed "
            "that it was trained with, or evaluate with --split all."
        )
    return record


def _tasks(run: RunFolder, kind: str, step: int) -> list[Task]:
    return [group[0].task for group in run.episodes(kind, step)]


def _ids(tasks: Iterable[Task]) -> set[str]:
    return {task.id for task in tasks}


def _names(recipe: Recipe) -> list[str]:
    source = (plain := recipe.plain())["dataset"] or plain["env"]
    return list(source) if isinstance(source, dict) else [source]


def _same_source(first: Recipe, second: Recipe) -> bool:
    return _names(first) == _names(second) and PYTHON_OBJECT not in _names(first)
