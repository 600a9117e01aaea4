"""Small models whose weights follow from their names, so that no weights are stored."""

import json
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import save_file

from mtrl_jax import Batch, Learner, Policy
from mtrl_jax.algorithms.optimizer import adam
from mtrl_jax.model.config import read_config
from mtrl_jax.model.loading import Model
from mtrl_jax.model.placement import Placement
from mtrl_jax.model.transformer import forward, initial_weights, output_embedding
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Sample
from mtrl_jax.settings import OptimizerSettings

REFERENCE = Path(__file__).parent / "reference"
LONGEST = 256
SHAPE = {
    "vocab_size": 48,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 2048,
}
SMALL = replace(read_config(SHAPE | {"model_type": "llama"}), lora_rank=2, lora_alpha=4)


def tensor(name, shape):
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    return (0.2 * values + ("norm" in name)).astype(np.float32)


def write_reference_model(folder, name, shards=1):
    """A Hugging Face folder for one of the stored references. Returns the reference."""
    reference = json.loads((REFERENCE / f"{name}.json").read_text())
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(reference["config"]))
    files = (
        [f"part-{n}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    homes = {name: files[index % shards] for index, name in enumerate(reference["shapes"])}
    for file in files:
        own = {n: tensor(n, shape) for n, shape in reference["shapes"].items() if homes[n] == file}
        save_file(own, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return reference


def random_weights(config, salt=""):
    shapes = jax.eval_shape(lambda: initial_weights(config, jax.random.key(0)))
    return jax.tree_util.tree_map_with_path(
        lambda path, shape: tensor(jax.tree_util.keystr(path) + salt, shape.shape), shapes
    )


@jax.default_matmul_precision("highest")
def plain_logits(config, weights, tokens):
    """One causal sequence through textbook attention: what the fast paths must equal."""
    jnp = jax.numpy

    def attend(queries, kv, *_):
        keys, values = jnp.repeat(kv, config.heads // config.kv_heads, axis=2).swapaxes(0, 1)
        scores = jnp.where(
            jnp.tri(len(tokens), dtype=bool), jnp.einsum("qhd,khd->hqk", queries, keys), -1e30
        )
        return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores), values), None, None

    hidden, _, _ = forward(config, weights, tokens, jnp.arange(len(tokens)), attend, None, None)
    return (hidden @ output_embedding(config, weights).T)[:, : config.token_count]


def random_episodes(seed, vocabulary=48, longest_prefix=150):
    """Episodes that share a prefix and tasks, sometimes coincide, and sometimes branch."""
    rng = np.random.default_rng(seed)

    def tokens(low, high, kinds=vocabulary):
        return rng.integers(kinds, size=rng.integers(low, high + 1)).tolist()

    shared, episodes = tokens(1, longest_prefix), []
    for task in [tokens(0, 30) for _ in range(rng.integers(1, 4))]:
        for _ in range(rng.integers(1, 4)):
            prompt, samples = shared + task, []
            for _ in range(rng.integers(1, 4)):
                ids = tokens(1, 10, kinds=rng.choice([2, vocabulary]))
                samples.append(Sample(prompt, ids, (-3.5 - rng.random(len(ids))).tolist()))
                prompt = prompt + (ids if rng.random() < 0.8 else ids[1:]) + tokens(0, 12)
            episodes.append((samples, rng.standard_normal(len(samples))))
    return episodes


def as_batch(episodes, weight=0.02):
    batch = Batch.of_samples([samples for samples, _ in episodes])
    advantages = [
        advantage
        for samples, by_turn in episodes
        for sample, advantage in zip(samples, by_turn, strict=True)
        for _ in sample.ids
    ]
    weights = np.full(len(advantages), weight, np.float32)
    return batch.with_advantages(advantages).with_tokens(weights=weights)


def random_policy(config=SMALL, row_length=64, placement=None, salt="", temperature=1.0):
    """Without a tokenizer, and with few shapes, so that it compiles quickly."""
    model = Model(None, None, config, None, 2048, 256, placement or Placement.local())
    recipe = Recipe(micro_batch_tokens=row_length, temperature=temperature)
    policy = Policy.of(model, recipe, random_weights(config, salt))
    policy.passes.trunk_capacity, policy.passes.lengths = LONGEST, [row_length]
    return policy


def random_learner(*model, optimizer=None, reference=None, **options):
    optimizer = optimizer or adam(OptimizerSettings())
    return Learner(random_policy(*model, **options), optimizer, reference=reference)


@partial(jax.jit, static_argnums=0)
def _plain_scores(config, weights, tokens, temperature):
    logprobs = jax.nn.log_softmax(plain_logits(config, weights, tokens) / temperature)
    chosen = logprobs[np.arange(LONGEST), jax.numpy.roll(tokens, -1)]
    return jax.numpy.stack([chosen, -(jax.numpy.exp(logprobs) * logprobs).sum(-1)])


def plain_scores(weights, turn, config=SMALL, temperature=1.0):
    """One turn alone: log-probs and entropies, [2, LONGEST], and which are its reply's."""
    tokens = np.array([*turn.prompt_ids, *turn.ids])
    padded = np.pad(tokens, (0, LONGEST - len(tokens)))
    is_reply = np.isin(np.arange(LONGEST), range(len(turn.prompt_ids) - 1, len(tokens) - 1))
    return _plain_scores(config, weights, padded, temperature), is_reply


def plain_logprobs(weights, turn):
    scores, is_reply = plain_scores(weights, turn)
    return np.asarray(scores)[0, is_reply]


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])
