"""Small models whose weights follow from their names, so that no weights are stored."""

import json
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from mtrl_jax import Batch, Learner, Policy
from mtrl_jax.algorithms.optimizer import adam
from mtrl_jax.algorithms.packing import pack
from mtrl_jax.model.config import read_config
from mtrl_jax.model.loading import Model
from mtrl_jax.model.placement import Placement
from mtrl_jax.model.reference import reference_logits
from mtrl_jax.model.transformer import initial_weights, split_trainable
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Sample
from mtrl_jax.sampling.shapes import ACCELERATOR_SHAPES, CPU_SHAPES
from mtrl_jax.settings import OptimizerSettings
from mtrl_jax.training.passes import Move
from mtrl_jax.training.prefix_stack import read_top
from mtrl_jax.training.rows import empty_totals, pad_targets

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
_ONE_SIZE = {"token_counts": (64,), "logit_counts": (64,), "draw_counts": (256,), "page_size": 8}
SMALL_SHAPES = {
    "cpu": replace(CPU_SHAPES, **_ONE_SIZE, tile_queries=16, block_pages=8, chunk_tokens=16),
    "accelerator": replace(
        ACCELERATOR_SHAPES, **_ONE_SIZE, tile_queries=32, chunk_tokens=16, steps=4, fewest_blocks=8
    ),
}
# Between them the first two have every mechanism that the sampler and the learner deal with.
FAMILIES = ["gpt_oss", "qwen3_5_moe"] + [
    pytest.param(name, marks=pytest.mark.slow)
    for name in ("granite3_moe", "qwen3_moe", "gemma3_text", "gemma4", "qwen3_5")
]


def tensor(name, shape):
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    if name.endswith(("_blocks", "_scales")):  # MXFP4
        return rng.randint(*(0, 256) if name.endswith("_blocks") else (121, 125), shape, np.uint8)
    # Multipliers lie near 1, and a recurrent layer forgets slowly enough for its state to matter.
    mean = 1 if "norm" in name or "scalar" in name else -3 if "A_log" in name else 0
    return (0.2 * rng.standard_normal(shape) + mean).astype(np.float32)


def load_in_transformers(folder, adapter=None):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    from transformers import AutoModelForCausalLM

    # Unpacked MXFP4 comes as bfloat16, whatever is asked for.
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).float()
    return peft.PeftModel.from_pretrained(model, adapter) if adapter else model


def write_reference_model(folder, name, shards=1, vocabulary=48):
    """A Hugging Face folder for one of the stored references. Returns the reference."""
    reference = json.loads((REFERENCE / f"{name}.json").read_text())
    reference["config"].get("text_config", reference["config"])["vocab_size"] = vocabulary
    for key, shape in reference["shapes"].items():
        shape[0] = vocabulary if "embed_tokens" in key or "lm_head" in key else shape[0]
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


def logprobs_in_transformers(model, tokens, token_count):
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        logits = model(torch.tensor([tokens]), use_cache=False).logits
    logprobs = logits[0, :, :token_count].log_softmax(-1).numpy()
    return logprobs[np.arange(len(tokens) - 1), tokens[1:]]


def reference_config(name):
    """With an adapter."""
    config = read_config(json.loads((REFERENCE / f"{name}.json").read_text())["config"])
    return replace(config, lora_rank=2, lora_alpha=4)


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
    policy.passes.smallest_prefix, policy.passes.lengths = LONGEST, [row_length]
    return policy


def gradient_inputs(policy, batch):
    """What the learner's program is given for the batch's first row."""
    passes, rows = policy.passes, pack(batch.sequences, policy.passes.row_length)
    move = Move(False, rows[:1], passes.row_length, passes.smallest_prefix)
    row, place, prefix = passes._inputs(move, passes._empty_stack([rows], passes._kv_dtype))
    from_beneath = read_top(passes._empty_stack([rows], "float32"), place)
    targets, zero = pad_targets(rows[0], move.length, batch.tokens), np.float32(0)
    totals = empty_totals(policy.trainable, zero)
    return *split_trainable(policy.weights), zero + 1, row, targets, prefix, from_beneath, totals


def random_learner(*model, optimizer=None, reference=None, **options):
    optimizer = optimizer or adam(OptimizerSettings())
    return Learner(random_policy(*model, **options), optimizer, reference=reference)


@partial(jax.jit, static_argnums=0)
def _plain_scores(config, weights, tokens, temperature):
    logprobs = jax.nn.log_softmax(reference_logits(config, weights, tokens) / temperature)
    chosen = logprobs[np.arange(LONGEST), jnp.roll(tokens, -1)]
    return jnp.stack([chosen, -(jnp.exp(logprobs) * logprobs).sum(-1)])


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
