import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mtrl_jax import Objective, Tokens, UserError, token_losses
from mtrl_jax.algorithms.losses import is_batch_loss

RATIOS = np.array([0.5, 1.0, 1.5, 5.0])


def loss_and_gradient(objective, logprobs, weights, advantage=1.0, reference=0.0, **fields):
    zeros = np.zeros(len(logprobs))
    tokens = Tokens.of(logprobs, zeros, zeros + advantage).replace(
        weights=jnp.array(weights), reference_logprobs=zeros + reference, entropies=zeros + 3
    )
    loss, gradient = jax.value_and_grad(
        lambda x: objective(tokens.replace(logprobs=x, **fields))[0]
    )(jnp.array(logprobs))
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
    loss, _ = loss_and_gradient(
        Objective("cross_entropy"), [-1.0, -100, -100, -3], [0.5, 0, 0, 0.5]
    )
    assert loss == 2


def test_a_masked_slot_cannot_make_nan():
    assert loss_and_gradient(Objective(), [0.0, 200], [1.0, 0]) == (-1, [-1, 0])


def test_kl_and_entropy_terms():
    loss, _ = loss_and_gradient(
        Objective(kl_coef=2.0), [-1.0], [1.0], advantage=0.0, reference=-0.5
    )
    assert loss == pytest.approx(2 * (np.exp(0.5) - 1.5))
    loss, _ = loss_and_gradient(Objective(entropy_coef=0.5), [-1.0], [1.0], advantage=0.0)
    assert loss == -1.5


def test_exploration_pays_for_entropy_where_it_is_marked_up_to_a_nat():
    marked = {"entropies": np.array([0.25, 3.0, 0.5]), "explored": np.array([1.0, 1.0, 0.0])}
    loss, _ = loss_and_gradient(Objective(exploration_coef=2.0), [0.0] * 3, [1.0] * 3, 0, **marked)
    assert loss == pytest.approx(-2 * (0.25 + 1))


@pytest.mark.parametrize(("high", "loss", "each"), [(1.2, -1.105171, -0.368390), (1.1, -1.1, 0)])
def test_gspo(high, loss, each):
    objective = Objective("gspo", clip_low=0.8, clip_high=high)
    value, gradient = loss_and_gradient(objective, [0.2, -0.1, 0.2], [1.0] * 3)
    assert [value, *gradient] == pytest.approx([loss, each, each, each], abs=1e-6)


def test_gspo_weighs_episodes_equally_and_caps_the_weight_of_a_stale_token():
    tokens = Tokens.of([0, 0, 0, 0], [0, 0, 0, 0], [1, 1, 1, 3], episode=[0, 0, 0, 1])
    assert Objective("gspo")(tokens)[0] == -2
    stale = tokens.replace(sampling_logprobs=np.log([2, 2, 2, 0.1]))
    assert Objective("gspo")(stale)[0] == pytest.approx(-(0.5 + 3 * 2) / 2)


def test_the_two_kinds_of_loss_are_told_apart():
    of_batch = [lambda t: 0, lambda t, clip_low, clip_high=2: 0, lambda t, *, beta=1, **more: 0]
    of_token = [lambda a, b, c: 0, lambda a, b, c, clip_low=1: 0, lambda *arrays: 0]
    assert list(map(is_batch_loss, of_batch + of_token)) == [True] * 3 + [False] * 3
    with pytest.raises(UserError, match="Objective"):
        token_losses("gspo", [0], [0], [1])
    with pytest.raises(UserError, match=r"one number.*loss has shape \(1,\)"):
        Objective(lambda tokens: tokens.logprobs)(Tokens.of([0], [0], [1]))
