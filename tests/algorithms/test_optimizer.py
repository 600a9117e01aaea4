import numpy as np
import optax
import pytest

from mtrl_jax.algorithms.optimizer import adam, learning_rates
from mtrl_jax.settings import OptimizerSettings


@pytest.mark.parametrize(
    ("schedule", "warmup", "expected"),
    [
        ("constant", 0, [1, 1, 1, 1]),
        ("constant", 4, [0.25, 0.5, 0.75, 1]),
        ("linear", 0, [1, 0.75, 0.5, 0.25]),
        ("cosine", 1, [1, 1, 0.75, 0.25]),
        ("linear", 8, [1 / 8, 2 / 8, 3 / 8, 4 / 8]),
        (lambda done: 0.5**done, 2, [0.5, 0.5, 0.25, 0.125]),
    ],
)
def test_the_rate_of_each_step(schedule, warmup, expected):
    keys = {"learning_rate_schedule": schedule, "warmup_steps": warmup}
    rate = learning_rates(OptimizerSettings(learning_rate=2, **keys), steps=4)
    assert [rate(step) / 2 for step in (1, 2, 3, 4)] == pytest.approx(expected)


def test_the_optimizer_is_adamw_at_a_rate_of_one():
    weights, gradient = np.float32([1, -2, 3]), np.float32([0.1, 0.2, -0.3])
    ours, theirs = (
        optimizer.update(gradient, optimizer.init(weights), weights)[0]
        for optimizer in (
            adam(OptimizerSettings(adam_weight_decay=0.1)),
            optax.adamw(1.0, weight_decay=0.1),
        )
    )
    assert np.allclose(ours, theirs, atol=1e-4)
