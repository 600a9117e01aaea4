"""A content-moderation procedure with two answer fields and a branch on a count."""

import random
from collections.abc import Generator
from functools import partial
from typing import Any

from mtrl_jax.envs.builtin.generation import CARELESSNESS, distinct_ids, hold_out, look_up
from mtrl_jax.envs.environment import Environment
from mtrl_jax.records import Task, ToolCall

PROCEDURE = """\
You moderate reported posts. Decide what happens to the post and to its author.
1. Scan the post.
2. If it is clean, the post is keep and the author is none.
3. If it is a threat, the post is escalate and the author is ban.
4. If it is spam or abuse, the post is hide for spam and remove for abuse, and you must check \
the author's strikes: 0 means warn, 1 or 2 means suspend, and 3 or more means ban."""

REPORTS = (
    "There is a report about post {}.",
    "Please review post {}.",
    "A reader flagged post {}.",
)
POST_ACTIONS = {"clean": "keep", "threat": "escalate", "spam": "hide", "abuse": "remove"}
WITHOUT_CHECK = {"clean": "none", "threat": "ban"}


def moderation(seed: int = 0) -> Environment:
    rng = random.Random(f"moderation {seed}")
    posts, authors, tasks = {}, {}, []
    for post_id, author_id in zip(distinct_ids(rng, "P"), distinct_ids(rng, "U"), strict=True):
        (category,) = rng.choices(list(POST_ACTIONS), [2, 1, 3, 3])
        (strikes,) = rng.choices(range(5), [2, 1, 1, 1, 1])
        posts[post_id] = {"category": category, "author_id": author_id}
        authors[author_id] = {"strikes": strikes}
        data = {"post_id": post_id, "author_id": author_id}
        prompt = rng.choice(REPORTS).format(post_id)
        tasks.append(Task(prompt, _decide(category, strikes), data, post_id))

    def scan_post(post_id: str) -> dict[str, str]:
        """A post's category and author."""
        return look_up(posts, post_id)

    def get_author(author_id: str) -> dict[str, int]:
        """An author's earlier strikes."""
        return look_up(authors, author_id)

    return Environment(
        hold_out(tasks),
        [scan_post, get_author],
        instructions=PROCEDURE,
        policies={"careless": partial(_operate, CARELESSNESS), "oracle": partial(_operate, 0)},
    )


def _decide(category: str, strikes: int) -> dict[str, str]:
    by_strikes = "warn" if strikes == 0 else "suspend" if strikes < 3 else "ban"
    return {"post": POST_ACTIONS[category], "author": WITHOUT_CHECK.get(category, by_strikes)}


def _operate(carelessness: float, task: Task, rng: random.Random) -> Generator[ToolCall, Any, Any]:
    post = yield ToolCall("scan_post", {"post_id": task.data["post_id"]})
    if post["category"] in WITHOUT_CHECK or rng.random() < carelessness:
        return _decide(post["category"], strikes=0)
    author = yield ToolCall("get_author", {"author_id": post["author_id"]})
    return _decide(post["category"], author["strikes"])
