import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import GRANITE, downloaded, only_on_a_cpu
from random_models import REFERENCE, SHAPE, SMALL, write_reference_model

from mtrl_jax import UserError
from mtrl_jax.model.config import read_config
from mtrl_jax.model.huggingface import load_config, load_params
from mtrl_jax.model.logprobs import head_gradient, target_logprobs
from mtrl_jax.model.placement import Placement
from mtrl_jax.model.precision import linear
from mtrl_jax.model.reference import reference_logits
from mtrl_jax.sampling.forward import Draws, draw

LLAMA = SHAPE | {"model_type": "llama"}
RANDOM_MODELS = sorted(p.stem for p in REFERENCE.glob("*.json") if "shapes" in p.read_text())
GEMMA4 = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0}
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
HYBRID = {"model_type": "granitemoehybrid"}


def logits_from(folder, tokens):
    config = load_config(folder)
    weights = {"params": load_params(folder, config, Placement.local(), frozen=True)}
    return np.asarray(
        jax.jit(reference_logits, static_argnums=0)(config, weights, np.array(tokens))
    )


def both_sides(hidden, head, temperature=1.0, top_p=1.0, **config):
    """500 draws from one distribution, with the sampler's and the learner's log-probs."""
    config, head, hidden = replace(SMALL, **config), jnp.array(head), jnp.array([hidden])
    rows, uniforms = np.zeros(500, int), np.random.default_rng(0).random((500, 2))
    draws = Draws(rows[:1], np.array([temperature]), np.array([top_p]), rows, uniforms[None])
    outer = {"params": {"embed_tokens": head, "lm_head": head}}
    ((tokens, sampled, _),) = jax.jit(draw, static_argnums=0)(config, outer, hidden, draws)
    tokens = tokens.astype(int)
    learned, _ = jax.jit(target_logprobs, static_argnums=0)(
        config, head, hidden, rows, tokens, temperature or 1.0
    )
    assert np.asarray(sampled) == pytest.approx(np.asarray(learned), abs=1e-6)
    return np.asarray(tokens), np.asarray(sampled)


@pytest.mark.parametrize(
    ("name", "shards"), [(own, 1 + n % 3) for n, own in enumerate(RANDOM_MODELS)]
)
def test_logits_match_transformers(tmp_path, name, shards):
    reference = write_reference_model(tmp_path, name, shards)
    logits = logits_from(tmp_path, reference["tokens"])[3::4]
    assert np.abs(logits - reference["every_fourth_logits"]).max() < 1e-4


@pytest.mark.parametrize(
    ("name", "hub_name"),
    [
        ("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("granite_350m", GRANITE),
        pytest.param("granite_1b_a400m", GRANITE_MOE, marks=pytest.mark.slow),
    ],
)
def test_logits_of_real_models(name, hub_name):
    reference = json.loads((REFERENCE / f"{name}.json").read_text())
    logits = logits_from(downloaded(hub_name), reference["tokens"])[:, ::1000]
    assert np.abs(logits - reference["every_1000th_logit"]).max() < 1e-3


def test_llama3_rope_in_both_layouts():
    scaling = {"rope_type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4}
    scaling["original_max_position_embeddings"] = 8192
    old = read_config(LLAMA | {"head_dim": 64, "rope_theta": 500000, "rope_scaling": scaling})
    new = read_config(LLAMA | {"head_dim": 64, "rope_parameters": scaling | {"rope_theta": 500000}})
    assert old == new
    assert new.stacks[0].mixer.rope.frequencies[-1] == pytest.approx(9.418e-8, rel=1e-4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "mixtral"}, "mixtral"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "quantised"),
        (HYBRID, "Mamba"),
        (HYBRID | {"layer_types": ["attention", "mamba"]}, "Mamba"),
        (HYBRID | {"layer_types": ["full_attention", "linear_attention"]}, "Mamba"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [1]}, "mlp_only_layers"),
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 2}, "decoder_sparse_step"),
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "fp8"}}, "fp8"),
        ({"model_type": "gpt_oss", "layer_types": ["full_attention"]}, "num_hidden_layers"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "gemma4_text"}, "hidden_size_per_layer_input"),
        (GEMMA4 | {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        (GEMMA4 | {"enable_moe_block": True}, "enable_moe_block"),
        (GEMMA4 | {"per_layer_config": {"0": {"intermediate_size": 8}}}, "intermediate_size"),
        ({"model_type": "qwen3_5", "quantization_config": {"quant_method": "fp8"}}, "fp8"),
        ({"model_type": "qwen3_5_text", "attn_output_gate": False}, "attn_output_gate"),
    ],
)
def test_unknown_models_are_refused(change, cause):
    with pytest.raises(UserError, match=cause):
        read_config(LLAMA | change)


def test_damaged_weights_are_named(tmp_path):
    write_reference_model(tmp_path, "qwen3", shards=2)
    (tmp_path / "part-1.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match="part-1.safetensors"):
        logits_from(tmp_path, [1])


def test_a_spare_vocabulary_row_is_never_drawn():
    tokens, logprobs = both_sides([1.0], [[0.0], [0], [0], [50]], token_count=3)
    assert set(tokens) == {0, 1, 2}
    assert logprobs == pytest.approx(np.log(1 / 3))


def test_temperature_applies_on_both_sides():
    tokens, logprobs = both_sides([1.0], [[2.0], [0]], temperature=0.5)
    assert logprobs[tokens == 0] == pytest.approx(-0.018150, abs=1e-6)
    assert not both_sides([1.0], [[0.1], [0]], temperature=0.0)[0].any()


def test_top_p_cuts_the_tail():
    tokens, _ = both_sides([1.0], np.log([[0.5], [0.3], [0.2]]), top_p=0.75)
    assert np.bincount(tokens, minlength=3) / 500 == pytest.approx([0.625, 0.375, 0], abs=0.05)


def test_logits_are_float32_when_products_are_bfloat16():
    tokens, logprobs = both_sides([1.0, 1.0], [[20, 0.0625], [20, 0]], dtype="bfloat16")
    assert logprobs[tokens == 0] == pytest.approx(-0.66239, abs=1e-5)


@only_on_a_cpu
def test_logits_never_exist_for_a_whole_row():
    config = replace(SMALL, token_count=151_936)

    def gradients(hidden, head, targets):
        def loss_of(scores, _):
            return scores.sum(), {}

        return head_gradient(config, loss_of, head, hidden, targets, targets, 1.0, True, True)

    shapes = ((4096, 256), "float32"), ((151_936, 256), "float32"), ((4096,), "int32")
    compiled = jax.jit(gradients).lower(*(jax.ShapeDtypeStruct(*s) for s in shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**30


@pytest.mark.parametrize("tokens", [1, 64])
@pytest.mark.parametrize("shape", [(1, 32), (32, 1), (2, 48), (48, 2), (128, 16), (64, 64)])
def test_a_weights_bfloat16_gradient_is_that_of_rounded_operands(tokens, shape):
    rng = np.random.default_rng(0)
    inputs, cotangent = (rng.normal(size=(tokens, n)).astype(jnp.bfloat16) for n in shape[::-1])

    def loss(weight, inputs, cotangent):
        return (linear(inputs, weight, "bfloat16") * cotangent).sum()

    inputs, cotangent = inputs.astype("f"), cotangent.astype("f")
    gradient = jax.jit(jax.grad(loss))(np.zeros(shape, "f"), inputs, cotangent)
    assert np.asarray(gradient) == pytest.approx(cotangent.T @ inputs, abs=1e-4)
