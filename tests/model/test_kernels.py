"""The code around the GPU's kernels. On a CPU, stand-ins take their place."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from random_models import (
    SMALL_SHAPES,
    as_batch,
    flat,
    random_episodes,
    random_learner,
    random_policy,
    reference_config,
)

from mtrl_jax import Learner, RunError
from mtrl_jax.model import cudnn, hopper, recurrence, runtime
from mtrl_jax.model.attention import Partial, attend_masked
from mtrl_jax.model.config import read_config
from mtrl_jax.model.loading import needs_remat, with_gpu_kernels
from mtrl_jax.model.placement import Placement
from mtrl_jax.model.precision import saved_for_backward
from mtrl_jax.sampling import hopper_attention, paged_attention
from mtrl_jax.sampling.decoder import Decoder
from mtrl_jax.sampling.shapes import HOPPER_SHAPES
from mtrl_jax.settings import ModelSettings
from mtrl_jax.training import device_check, rows

SHAPE = {
    "vocab_size": 48,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
}
GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 4}


def visibility(queries, keys, mask):
    """[batch, 1, queries, keys]."""
    asking, asked = jnp.arange(queries.shape[2])[:, None], jnp.arange(keys.shape[2])
    visible = jnp.ones((len(queries), len(asking), len(asked)), bool)
    if mask.visible is not None:
        visible &= mask.visible
    if mask.lengths:
        visible &= (asking < mask.lengths[0][:, None, None]) & (
            asked < mask.lengths[1][:, None, None]
        )
    return (visible & (asked <= asking) if mask.is_causal else visible)[:, None]


def scores_of(queries, keys, mask):
    assert queries.dtype == keys.dtype == jnp.bfloat16
    keys = keys.repeat(queries.shape[1] // keys.shape[1], 1).astype("float32")
    return jnp.where(visibility(queries, keys, mask), queries.astype("float32") @ keys.mT, -jnp.inf)


def forward(queries, keys, values, mask):
    """As cuDNN defines it, with NaN for what it leaves undefined."""
    scores = scores_of(queries, keys, mask)
    values = values.repeat(queries.shape[1] // keys.shape[1], 1).astype("float32")
    outputs = jax.nn.softmax(scores) @ values
    return Partial(outputs.astype("bfloat16"), jax.nn.logsumexp(scores, -1) + 0 * outputs[..., 0])


def backward(queries, keys, values, mask, result, cotangent):
    weights = jnp.exp(scores_of(queries, keys, mask) - result.log_sums[..., None])
    is_seen, group = (
        visibility(queries, keys, mask).any(2)[..., None],
        queries.shape[1] // keys.shape[1],
    )
    queries, cotangent = queries.astype("float32"), cotangent.astype("float32")
    keys, values = (x.repeat(group, 1).astype("float32") for x in (keys, values))
    by_scores = weights * (
        cotangent @ values.mT - (cotangent * result.outputs).sum(-1, keepdims=True)
    )
    by_kv = by_scores.mT @ queries, weights.mT @ cotangent
    by_kv = [x.reshape(1, -1, group, *x.shape[2:]).sum(2) for x in by_kv]
    by_kv = [jnp.where(is_seen | (not mask.lengths), x, jnp.nan) for x in by_kv]
    return [x.astype("bfloat16") for x in (by_scores @ keys, *by_kv)]


def grouped_product(x, weights, transpose, layer, experts, tile_count):
    assert x.shape[1] % hopper.BLOCK == 0
    matrices = weights[layer, experts].astype("bfloat16").astype("float32")
    outputs = x @ (matrices.mT if transpose else matrices)
    return jnp.where(jnp.arange(len(x))[:, None, None] < tile_count, outputs, jnp.nan)


def attend_pages(queries, keys, values, pages, page_counts, bounds):
    """In one split."""
    tiles, kv_heads, rows, size = queries.shape
    keys, values = (
        x[pages].swapaxes(1, 2).reshape(tiles, kv_heads, -1, size) for x in (keys, values)
    )
    first, end = (jnp.tile(bounds[:, :, side], rows // 64).mT[..., None] for side in range(2))
    offsets = jnp.arange(keys.shape[2] // pages.shape[1])
    is_listed = jnp.arange(pages.shape[1]) < page_counts[:, None]
    visible = (first <= offsets) & (offsets < end) & is_listed[:, None, :, None]
    result = attend_masked(queries, keys, values, visible.reshape(tiles, rows, -1), "float32")
    return Partial(result.outputs[:, None], result.log_sums[:, None])


@pytest.fixture
def capability(monkeypatch):
    if runtime.cuda_capability():
        return runtime.cuda_capability()
    monkeypatch.setattr(cudnn, "forward", forward)
    monkeypatch.setattr(cudnn, "backward", backward)
    monkeypatch.setattr(hopper, "grouped_product", grouped_product)
    monkeypatch.setattr(hopper_attention, "attend_pages", attend_pages)
    monkeypatch.setattr(runtime, "on_cpu", lambda: False)
    return 9.0


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [{"model_type": "llama"}, GPT_OSS | {"sliding_window": 24}], ids=["llama", "gpt_oss"]
)
def test_the_kernels_give_what_the_blocks_and_the_reference_give(keys, capability):
    plain = replace(read_config(SHAPE | keys), dtype="bfloat16", lora_rank=2, lora_alpha=0.4)
    config = with_gpu_kernels(plain, capability)
    assert config.cudnn_head_size
    fused, blocks = random_learner(config), random_learner(plain)  # each runs `check_gradient`
    assert fused.policy.passed_checks
    for batch in map(as_batch, map(random_episodes, range(3))):
        gradient, expected = (
            flat(one.gradient(batch, "cross_entropy")[0]) for one in (fused, blocks)
        )
        assert np.linalg.norm(gradient - expected) < 0.1 * np.linalg.norm(expected)
    model = fused.policy.model
    decoder = Decoder(config, 1024, model.placement, 4, SMALL_SHAPES["accelerator"])
    decoder.load(fused.policy.weights, 0)
    device_check.check_sampler(model, fused.policy.weights, decoder)


@pytest.mark.parametrize("transpose", [True, False])
def test_the_hopper_kernel_multiplies_each_tile_by_its_expert(transpose):
    interpret = False
    if runtime.cuda_capability() != 9:
        if jax.__version_info__ < (0, 11, 2):
            pytest.skip("this JAX cannot interpret Hopper's matrix instructions")
        from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

        interpret = InterpretGPUParams()
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3, 64, 384)).astype(jnp.bfloat16)
    weights = rng.standard_normal((2, 3, 384, 384)).astype(jnp.bfloat16)
    inputs = transpose, 1, np.array([2, 0, 1], np.int32), 2
    outputs = jax.jit(lambda *arrays: hopper.grouped_product(*arrays, *inputs, interpret))(
        x, weights
    )
    expected = grouped_product(x.astype("float32"), weights, *inputs)
    assert np.abs(outputs - expected)[:2].max() < 0.01 * np.abs(expected[:2]).max()


@pytest.mark.parametrize("size", hopper_attention.HEAD_SIZES)
@pytest.mark.parametrize("kv_heads", [1, 32], ids=["split", "whole"])
def test_the_hopper_kernel_attends_to_the_listed_pages(size, kv_heads):
    if runtime.cuda_capability() != 9:
        pytest.skip("JAX cannot interpret this kernel")
    rng = np.random.default_rng(0)
    shapes = (4, kv_heads, 128, size), (50, kv_heads, 64, size), (50, kv_heads, 64, size)
    arrays = [(0.5 * rng.standard_normal(shape)).astype(jnp.bfloat16) for shape in shapes]
    pages, counts = rng.integers(50, size=(4, 70), dtype=np.int32), np.int32([70, 0, 1, 19])
    inputs = *arrays, pages, counts, rng.integers(-9, 73, size=(4, 70, 2, 64), dtype=np.int32)
    result, expected = (
        paged_attention._join_blocks(jax.jit(attend)(*inputs))
        for attend in (hopper_attention.attend_pages, attend_pages)
    )
    sees_any = expected.log_sums > -1e9
    assert np.array_equal(result.log_sums > -1e9, sees_any)
    assert np.abs(result.log_sums - expected.log_sums)[sees_any].max() < 0.01
    assert np.abs(result.outputs - expected.outputs).max() < 0.02


@pytest.mark.parametrize(
    "keys",
    [
        GPT_OSS | {"sliding_window": 24, "num_attention_heads": 12},
        pytest.param({"model_type": "llama", "num_attention_heads": 6}, marks=pytest.mark.slow),
    ],
    ids=["gpt_oss", "llama"],
)
def test_the_sampler_is_right_with_the_hopper_kernel(keys, capability, monkeypatch):
    monkeypatch.setitem(device_check.LOGPROB_TOLERANCE, "bfloat16", 0.06)
    sizes = SHAPE | {"head_dim": 64, "hidden_size": 192}
    plain = replace(read_config(sizes | keys), dtype="bfloat16", lora_rank=2, lora_alpha=0.4)
    policy = random_policy(with_gpu_kernels(plain, capability))
    if not paged_attention.uses_kernel(policy.model.config):
        pytest.skip("this GPU is no Hopper")
    shapes = replace(HOPPER_SHAPES, token_counts=(64,), logit_counts=(64,), draw_counts=(256,))
    decoder = Decoder(policy.model.config, 1024, policy.model.placement, 4, shapes)
    decoder.load(policy.weights, 0)
    device_check.check_sampler(policy.model, policy.weights, decoder)


def test_rounding_survives_the_compiler(capability):
    x = np.random.default_rng(0).standard_normal(64, np.float32)
    program = jax.jit(lambda x: saved_for_backward(x, "bfloat16"))
    assert "reduce_precision" in program.lower(x).as_text()
    assert np.array_equal(program(x), x.astype(jnp.bfloat16).astype(np.float32))


@pytest.fixture
def checked(monkeypatch):
    monkeypatch.setattr(device_check, "is_needed", lambda: True)


@pytest.mark.slow
def test_a_wrong_forward_pass_stops_the_job(checked, monkeypatch):
    """The fault that an H100 had: some heads of a recurrent layer are not normalised."""
    config = replace(reference_config("qwen3_5_moe"), lora_alpha=5)  # so that it compiles anew
    unit_heads = recurrence._unit_heads
    monkeypatch.setattr(recurrence, "_unit_heads", lambda *a: unit_heads(*a).at[1::2].mul(0.3))
    with pytest.raises(RunError, match="learner's log-probs are off"):
        random_policy(config).logprobs([[1, 2]])
    with pytest.raises(RunError, match="learner's gradient is off"):
        random_learner(config)


def test_a_wrong_gradient_of_the_shared_prefix_stops_the_job(checked, monkeypatch):
    config, hidden_and_kept = replace(reference_config("llama"), lora_alpha=5), rows.hidden_and_kept
    assert isinstance(random_learner(reference_config("llama")), Learner)
    monkeypatch.setattr(
        rows, "hidden_and_kept", lambda *a: hidden_and_kept(*a[:3], jax.lax.stop_gradient(a[3]))
    )
    with pytest.raises(RunError, match="learner's gradient is off by .*kernels=xla"):
        random_learner(config)


def test_a_wrong_sampler_stops_the_job(monkeypatch):
    policy, visible = (
        random_policy(replace(reference_config("llama"), lora_alpha=6)),
        paged_attention._visible,
    )
    monkeypatch.setattr(paged_attention, "_visible", lambda *a: visible(*a).at[..., ::8].set(False))
    decoder = Decoder(policy.model.config, 1024, policy.model.placement, 0, SMALL_SHAPES["cpu"])
    decoder.load(policy.weights, 0)
    with pytest.raises(RunError, match="sampler's log-probs are off"):
        device_check.check_sampler(policy.model, policy.weights, decoder)


@pytest.mark.parametrize(
    ("gigabytes", "devices", "sharded", "remat"),
    [(80, 1, False, False), (40, 1, False, True), (40, 4, False, True), (24, 4, True, True)],
)
def test_activations_are_kept_only_where_each_device_has_room(
    gigabytes, devices, sharded, remat, monkeypatch
):
    sizes = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    config = read_config(SHAPE | sizes | {"model_type": "qwen3"})
    config = replace(config, dtype="bfloat16", lora_rank=32)
    monkeypatch.setattr(Placement, "on_cpu", False)
    monkeypatch.setattr(Placement, "memory", gigabytes * devices * 10**9)
    settings = ModelSettings(micro_batch_tokens=2048, max_sequence_length=8192)
    assert needs_remat(config, settings, 65_536, Placement((None,) * devices, sharded)) == remat
