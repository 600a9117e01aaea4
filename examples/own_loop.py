"""A whole RL loop from public pieces. It runs offline, in a minute or two.

python examples/own_loop.py [RUN]    # RUN is a run of `tiny`, whose warm start saves most of that
"""

import sys
import tempfile

import jax.numpy as jnp
import numpy as np
import optax

from mtrl_jax import Learner, build_batch, load_policy, open_collector, train

STEPS = 25


def my_loss(tokens):
    """A loss of whole episodes: each one's likelihood ratio, clipped, times its advantage."""
    ratios = jnp.exp(tokens.episode_mean(tokens.logprobs - tokens.old_logprobs))
    advantages = tokens.episode_mean(tokens.advantages)
    losses = -jnp.minimum(ratios * advantages, jnp.clip(ratios, 0.95, 1.05) * advantages)
    return losses.mean(), {"ratio": ratios.mean()}


def held_out_success(collector):
    """Greedy and sampled."""
    played = (collector.collect(collector.tasks("val"), greedy=greedy) for greedy in (True, False))
    return [np.mean([episode.score.success for (episode,) in groups]) for groups in played]


def main(start):
    policy = load_policy(start, checkpoint=0)
    learner = Learner(policy, optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-4)))
    with open_collector(policy, "refund") as collector:
        before = held_out_success(collector)
        for step in range(1, STEPS + 1):
            groups = collector.collect(collector.draw(16), group_size=4)
            batch = build_batch(groups, learner.policy, advantage_method="group_based")
            metrics = learner.step(batch, my_loss, max_kl=0.01)
            collector.publish(learner.policy)
            reward = np.mean([episode.reward.total for group in groups for episode in group])
            print(f"step {step}: reward {reward:.2f}, gradient norm {metrics['grad_norm']:.2f}")
        after = held_out_success(collector)
    for way, first, last in zip(("greedy", "sampled"), before, after, strict=True):
        print(f"Held-out success, {way}: {first:.1%} before, {last:.1%} after")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        # A new model, taught the form of a conversation but only half of the procedure.
        keys = {"max_steps": 0, "max_eval_tasks": 1, "mlflow_experiment": None}
        main(sys.argv[1] if sys.argv[1:] else train("tiny", folder, **keys).out)
