import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mtrl_jax import token_losses
from mtrl_jax.algorithms.losses import Objective
from mtrl_jax.algorithms.packing import Targets
from mtrl_jax.algorithms.sequences import token_weights

RATIOS = np.array([0.5, 1.0, 1.5, 5.0])


def loss_and_gradient(objective, logprobs, weights, advantage=1.0, reference=0.0):
    zeros = jnp.zeros(len(logprobs))
    targets = Targets(
        zeros, zeros, zeros, zeros + advantage, jnp.array(weights), zeros + reference, zeros
    )
    loss, gradient = jax.value_and_grad(lambda x: objective(x, zeros + 3, targets)[0])(
        jnp.array(logprobs)
    )
    return float(loss), gradient.tolist()


@pytest.mark.parametrize(
    ("loss_fn", "advantage", "losses", "gradient"),
    [
        ("importance_sampling", 1, -RATIOS, -RATIOS),
        ("ppo", 1, [-0.5, -1, -1.2, -1.2], [-0.5, -1, 0, 0]),
        ("ppo", -1, [0.8, 1, 1.5, 5], [0, 1, 1.5, 5]),
        ("cispo", 1, -np.array([0.5, 1, 1.5, 4]) * np.log(RATIOS), [-0.5, -1, -1.5, -4]),
    ],
)
def test_values_and_gradients(loss_fn, advantage, losses, gradient):
    def of(logprobs):
        return token_losses(loss_fn, logprobs, np.zeros(4), np.full(4, advantage))

    assert np.asarray(of(np.log(RATIOS))) == pytest.approx(losses, abs=1e-6)
    assert np.asarray(jax.grad(lambda x: of(x).sum())(np.log(RATIOS))) == pytest.approx(gradient)


def test_bounds_are_absolute():
    assert token_losses("ppo", [np.log(3)], [0], [1], clip_low=0.5, clip_high=2).tolist() == [-2]


def test_masked_tokens_do_not_reach_the_loss():
    weight = token_weights("token_mean", np.array([2]))[0]
    loss, _ = loss_and_gradient(
        Objective(imitate=True), [-1.0, -100, -100, -3], [weight, 0, 0, weight]
    )
    assert loss == 2


def test_a_masked_slot_cannot_make_nan():
    assert loss_and_gradient(Objective(), [0.0, 200], [1.0, 0]) == (-1, [-1, 0])


def test_aggregations():
    lengths = np.array([1, 3, 0])
    assert (token_weights("token_mean", lengths) @ [4, 3, 0]) == 1.75
    assert (token_weights("episode_mean", lengths) @ [4, 3, 0]) == 2.5
    assert (token_weights("token_sum", lengths) @ [4, 3, 0]) == 7


def test_kl_and_entropy_terms():
    loss, _ = loss_and_gradient(
        Objective(kl_coef=2.0), [-1.0], [1.0], advantage=0.0, reference=-0.5
    )
    assert loss == pytest.approx(2 * (np.exp(0.5) - 1.5))
    loss, _ = loss_and_gradient(Objective(entropy_coef=0.5), [-1.0], [1.0], advantage=0.0)
    assert loss == -1.5


def test_exploration_pays_for_entropy_where_it_is_marked_up_to_a_nat():
    zeros = jnp.zeros(3)
    targets = Targets(zeros, zeros, zeros, zeros, zeros + 1, zeros, jnp.array([1.0, 1.0, 0.0]))
    loss, _ = Objective(exploration_coef=2.0)(zeros, jnp.array([0.25, 3.0, 0.5]), targets)
    assert loss == pytest.approx(-2 * (0.25 + 1))
