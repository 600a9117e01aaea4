"""A support-ticket procedure: look up the order, on one branch check the customer, decide."""

import random
from collections.abc import Generator
from functools import partial
from typing import Any

from mtrl_jax.envs.builtin.generation import CARELESSNESS, distinct_ids, hold_out, look_up
from mtrl_jax.envs.environment import Environment
from mtrl_jax.records import Task, ToolCall

PROCEDURE = """\
You handle refund tickets.
1. Look up the order.
2. If it is lost, the decision is refund. If it is shipped, the decision is wait.
3. If it is delivered, you must check the customer's standing: good means refund, \
flagged means deny, and disputed means escalate."""

TICKETS = (
    "I want my money back for order {}.",
    "It never came, so please refund order {}.",
    "I would like a refund on order {}.",
)
BY_STATUS = {"lost": "refund", "shipped": "wait"}
BY_STANDING = {"good": "refund", "flagged": "deny", "disputed": "escalate"}


def refund(seed: int = 0) -> Environment:
    rng = random.Random(f"refund {seed}")
    orders, customers, tasks = {}, {}, []
    for order_id, customer_id in zip(distinct_ids(rng, "A"), distinct_ids(rng, "C"), strict=True):
        (status,) = rng.choices(["lost", "shipped", "delivered"], [1, 1, 3])
        standing = rng.choice(list(BY_STANDING))
        orders[order_id] = {"status": status}
        if status == "delivered":
            orders[order_id]["customer_id"] = customer_id
        customers[customer_id] = {"standing": standing}
        labels = {"decision": BY_STATUS.get(status, BY_STANDING[standing])}
        data = {"order_id": order_id, "customer_id": customer_id}
        tasks.append(Task(rng.choice(TICKETS).format(order_id), labels, data, order_id))

    def get_order(order_id: str) -> dict[str, str]:
        """An order's status, and who received it."""
        return look_up(orders, order_id)

    def get_customer(customer_id: str) -> dict[str, str]:
        """A customer's standing."""
        return look_up(customers, customer_id)

    return Environment(
        hold_out(tasks),
        [get_order, get_customer],
        instructions=PROCEDURE,
        policies={"careless": partial(_operate, CARELESSNESS), "oracle": partial(_operate, 0)},
    )


def _operate(carelessness: float, task: Task, rng: random.Random) -> Generator[ToolCall, Any, Any]:
    order = yield ToolCall("get_order", {"order_id": task.data["order_id"]})
    if order["status"] in BY_STATUS:
        return {"decision": BY_STATUS[order["status"]]}
    if rng.random() < carelessness:
        return {"decision": "refund"}
    customer = yield ToolCall("get_customer", {"customer_id": order["customer_id"]})
    return {"decision": BY_STANDING[customer["standing"]]}
