"""The task records of runs of formats 1 and 2, as records of today."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from mtrl_jax.algorithms.seeds import derive_seed
from mtrl_jax.envs.builtin import BUILT_IN
from mtrl_jax.envs.environment import SPLITS
from mtrl_jax.envs.identity import Identity, identity_of, question_of
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.errors import UserError
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Task
from mtrl_jax.runs.folder import RunFolder
from mtrl_jax.training.task_record import Record, record_of, same_source, source_names, splits_alike

FORMAT_2 = "format 2"
"""The `env` of an entry that no task has matched yet. Its `id` is its old hashes."""
_WORDS = re.compile(r"\d+(?:\.\d+)?|[^\W\d]+|[-+*/^<>=%]")


def from_format_2(stored: Mapping[str, Sequence[list[str]]], mixture: Mixture) -> Record:
    """Format 2 held up to three hashes for each task, and did not name its environment."""
    record = {
        name: [Identity(FORMAT_2, " ".join(hashes), "") for hashes in listed]
        for name, listed in stored.items()
    }
    present = iter(_old_hashes(mixture.tasks("all")))
    if all(stored.get(s) == list(islice(present, len(mixture.tasks(s)))) for s in SPLITS):
        record |= record_of(mixture)  # which also tells apart the games that share their seeds
    return record


def with_tasks_matched(record: Record, mixture: Mixture) -> Record:
    """Entries of format 2 become the identities of the present tasks that share a hash."""
    if not any(entry.env == FORMAT_2 for listed in record.values() for entry in listed):
        return record
    tasks, by_hash = mixture.tasks("all"), defaultdict(list)
    for task, hashes in zip(tasks, _old_hashes(tasks), strict=True):
        for old_hash in hashes:
            by_hash[old_hash].append(identity_of(task))

    def matched(entry: Identity) -> list[Identity]:
        hashes = entry.id.split() if entry.env == FORMAT_2 else []
        return list(dict.fromkeys(found for old in hashes for found in by_hash[old])) or [entry]

    return {name: [new for old in olds for new in matched(old)] for name, olds in record.items()}


def from_format_1(run: RunFolder, recipe: Recipe, mixture: Mixture) -> Record:
    """Format 1 stored no record, so this is what the run's episodes prove."""
    saved, steps = run.recipe(), [row["step"] for row in run.metrics()]
    validated, first = _tasks(run, "val", 0), _tasks(run, "train", 1)
    if same_source(saved, recipe) and all(name in BUILT_IN for name in source_names(saved)):
        return record_of(Mixture.of_prompts(saved))
    if splits_alike(saved, recipe) and (first or validated) and mixture.tasks("train"):
        # The first draws depend on the whole training split, so they prove it unchanged.
        drawn = _ids(islice(mixture.draws(saved.seed, "train"), saved.global_batch_size))
        held_out = _ids(mixture.tasks("val")[: saved.max_eval_tasks])
        if (not first or drawn <= _ids(first)) and (not validated or held_out == _ids(validated)):
            return record_of(mixture)
    by_step = [_tasks(run, "train", step) for step in range(1, max(steps, default=0) + 1)]
    trained = list(dict.fromkeys(identity_of(task) for tasks in by_step for task in tasks))
    record = {"train": trained, "val": list(map(identity_of, validated)), "test": []}
    was_taught = saved.warm_start_demonstrations or saved.warm_start_from
    prompts = {identity_of(task).prompt for task in mixture.tasks("all")}
    shares_tasks = any(entry.prompt in prompts for entry in (*trained, *record["val"]))
    if steps and (same_source(saved, recipe) or shares_tasks) and (was_taught or not all(by_step)):
        raise UserError(
            f"{run.path} stored no list of its tasks, and its episodes do not show that they are "
            "split as they were, so none is known to be held out. Use the tasks and the split_seed "
            "that it was trained with and split_method=rank, or evaluate with --split all."
        )
    return record


def _old_hashes(tasks: Sequence[Task]) -> list[list[str]]:
    """Of each task's id, its words, and those of its words that few other prompts have."""
    texts = [question_of(task) for task in tasks]
    words = [tuple(_WORDS.findall(text.casefold())) or (text.strip(),) for text in texts]
    pairs = list(zip(tasks, words, strict=True))
    counts = Counter((task.env, word) for task, text in pairs for word in set(text))
    limits = {env: max(0.2 * n, 1) for env, n in Counter(task.env for task in tasks).items()}
    owners, found = defaultdict(set), []
    for task, text in pairs:
        fields = sorted(map(str, task.labels))
        parts = [("id", task.id, *fields), ("text", *text)]
        if rare := [word for word in text if counts[task.env, word] <= limits[task.env]]:
            parts.append(("rare", *rare, *fields))
        found.append([f"{derive_seed(*part):x}" for part in parts])
        for old_hash in found[-1][1:]:
            owners[old_hash].add(task.id)
    return [[old_hash for old_hash in hashes if len(owners[old_hash]) < 2] for hashes in found]


def _tasks(run: RunFolder, kind: str, step: int) -> list[Task]:
    return [group[0].task for group in run.episodes(kind, step)]


def _ids(tasks: Iterable[Task]) -> set[str]:
    return {task.id for task in tasks}
