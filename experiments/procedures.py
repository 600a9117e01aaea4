"""The procedures of reward_alone.py that are not built in, and the rewards that require lookups."""

import random
from dataclasses import replace

from mtrl_jax import Environment, Task, load_environment, required_steps

RULES = """\
You answer requests to renew a library loan.
1. Look up the loan.
2. If it has been renewed twice or more, the verdict is return.
3. Otherwise you must look up the book: if nobody is waiting for it, the verdict is renew, \
and if anybody is, the verdict is recall."""
REQUESTS = ("Can I keep loan {} longer?", "Please renew loan {}.", "I need more time on loan {}.")

rng = random.Random(0)
LOANS = {
    f"L{loan}": {"renewals": rng.choice([0, 0, 1, 1, 2, 3]), "book_id": f"B{book}"}
    for loan, book in zip(*(rng.sample(range(1000, 10_000), 1000) for _ in "LB"), strict=True)
}
BOOKS = {loan["book_id"]: {"waiting": rng.choice([0, 0, 0, 1, 2, 5])} for loan in LOANS.values()}


def get_loan(loan_id: str) -> dict:
    """How often a loan has been renewed, and its book."""
    return LOANS[loan_id]


def get_book(book_id: str) -> dict:
    """How many readers are waiting for a book."""
    return BOOKS[book_id]


def verdict(loan):
    if loan["renewals"] >= 2:
        return "return"
    return "recall" if BOOKS[loan["book_id"]]["waiting"] else "renew"


def library_lookups(task):
    return ["get_loan"] if task.labels["verdict"] == "return" else ["get_loan", "get_book"]


def moderation_lookups(task):
    needs_strikes = task.labels["post"] in ("hide", "remove")
    return ["scan_post", "get_author"] if needs_strikes else ["scan_post"]


library = Environment(
    [Task(rng.choice(REQUESTS).format(i), {"verdict": verdict(loan)}) for i, loan in LOANS.items()],
    [get_loan, get_book],
    instructions=RULES,
)
library_with_steps = replace(library, reward=required_steps(library_lookups))
moderation_with_steps = replace(
    load_environment("moderation"), reward=required_steps(moderation_lookups)
)
