"""Tools, tasks and a reward of your own: python examples/own_environment.py"""

import random

from mtrl_jax import Environment, Task, ToolCall, train

rng = random.Random(0)
STOCK = {f"item-{number}": rng.choice([0, 0, 3, 12]) for number in range(1000, 1400)}


def count_stock(item: str) -> int:
    """How many of an item are in the warehouse."""
    return STOCK[item]


def demonstrate(task, rng):
    count = yield ToolCall("count_stock", {"item": task.data["item"]})
    return {"action": "ship" if count or rng.random() < 0.6 else "reorder"}  # often wrong


env = Environment(
    tasks=[
        Task(f"A customer wants {item}.", {"action": "ship" if n else "reorder"}, {"item": item})
        for item, n in STOCK.items()
    ],
    tools=[count_stock],
    instructions="Check the stock. Ship the item if there is any; otherwise reorder it.",
    policies={"sloppy": demonstrate},
)

if __name__ == "__main__":
    print(train("smollm2", env=env, warm_start_demonstrations=100).metrics[-1]["val/success_rate"])
