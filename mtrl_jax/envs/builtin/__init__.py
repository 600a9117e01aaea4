"""Tasks of our own, generated from a seed."""

from collections.abc import Callable

from mtrl_jax.envs.builtin.moderation import moderation
from mtrl_jax.envs.builtin.refund import refund
from mtrl_jax.envs.builtin.restock import restock
from mtrl_jax.envs.builtin.sql import sql
from mtrl_jax.envs.environment import Environment

BUILT_IN: dict[str, Callable[[int], Environment]] = {
    "refund": refund,
    "moderation": moderation,
    "restock": restock,
    "sql": sql,
}
