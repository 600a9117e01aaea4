"""What users' reward and score functions return, checked and put in one shape."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from mtrl_jax.records import Reward, Score


def as_reward(given: Any, turns: int) -> Reward:
    """Raises ValueError for anything that is not a verdict, so that it is never taken for 0."""
    value, components = (
        (given.value, given.components) if isinstance(given, Reward) else (given, {})
    )
    value = value.tolist() if hasattr(value, "tolist") else value
    named = {str(name): _finite(part, f"component '{name}'") for name, part in components.items()}
    if isinstance(value, str) or not isinstance(value, Sequence):
        return Reward(_finite(value, "reward"), named)
    if len(value) not in (1, turns):
        raise ValueError(f"The reward has {len(value)} values for an episode of {turns} turns.")
    values = [_finite(part, "reward") for part in value]
    return Reward(values[0] if len(values) == 1 else values, named)


def as_score(given: Any) -> Score:
    if isinstance(given, Score):
        if isinstance(given.success, float) and given.success not in (0, 1):
            raise ValueError(f"A Score's success should be True or False, not {given.success!r}.")
        fields = {str(name): bool(right) for name, right in given.fields.items()}
        return Score(bool(given.success), bool(given.completed), fields)
    if given not in (0, 1):
        raise ValueError(f"The score should be True, False or a Score, not {given!r}.")
    return Score(bool(given))


def _finite(value: Any, what: str) -> float:
    value = value.item() if hasattr(value, "item") else value
    # The estimators square rewards in float32.
    if not isinstance(value, Real) or not math.isfinite(value) or abs(float(value)) > 1e15:
        raise ValueError(f"The {what} is {value!r}, not a finite number.")
    return float(value)
