"""Each family against transformers and PEFT, and the pieces that only some families have."""

import json
from functools import partial

import jax
import numpy as np
import pytest
from helpers import ROOT, background, byte_tokenizer, cpu_devices
from hypothesis import given, settings
from hypothesis import strategies as st
from random_models import (
    SHAPE,
    flat,
    load_in_transformers,
    logprobs_in_transformers,
    reference_config,
    write_reference_model,
)
from sharded_family import TOKENS, open_policy
from transformers import AutoConfig

from mtrl_jax import UserError, load_policy
from mtrl_jax.model import experts, grouped, tensor_files
from mtrl_jax.model.config import Recurrence, read_config
from mtrl_jax.model.families import FAMILIES, MULTIMODAL
from mtrl_jax.model.huggingface import unpack_mxfp4
from mtrl_jax.model.recurrence import Branches, Recurring, recur, state_shapes
from mtrl_jax.model.reference import reference_recurrence
from mtrl_jax.model.triangular import solve_lower

TOKEN_COUNT = 260


def write_model(folder, name, vocabulary=264):
    write_reference_model(folder, name, vocabulary=vocabulary)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rank"),
    [(name, 2) for name in ("granite3_moe", "qwen3_moe", "gpt_oss_mxfp4", "gemma3", "gemma4")]
    + [("qwen3_5", 2), ("qwen3_5_moe", 2), ("qwen3_5_moe_fused", 0), ("gpt_oss", 0)]
    + [("gemma3_text", 0)],
)
def test_a_sharded_step_and_its_exports_agree_with_transformers(tmp_path, name, rank):
    torch, base = pytest.importorskip("torch"), write_model(tmp_path / "base", name)
    script = ROOT / "tests/sharded_family.py"
    with background(script, base, rank, env=cpu_devices(4)) as process:
        assert process.wait() == 0, process.log.read_text()
    ours = np.load("results.npz")
    count = int(ours["token_count"])

    def exported(folder):
        return load_in_transformers(base, folder) if rank else load_in_transformers(folder)

    def gap(model, logprobs):
        return np.abs(logprobs_in_transformers(model, TOKENS, count) - logprobs).max()

    assert gap(load_in_transformers(base), ours["before"]) < 2e-4
    assert np.abs(ours["after"] - ours["before"]).max() > 0.05
    assert gap(exported("export"), ours["after"]) < 2e-4
    assert gap(load_in_transformers("merged"), ours["after"]) < 2e-4

    # An adapter's A is the same in both exports, since B starts at 0 and gives it no gradient.
    moved = exported("plus_gradient")
    start = exported("plus_gradient") if rank else load_in_transformers(base)
    trained = [(k, w) for k, w in start.named_parameters() if "lora_B" in k or not rank]
    for _, weight in trained:
        weight.requires_grad_().data *= not rank
    start.get_input_embeddings().padding_idx = None  # or that token would get no gradient
    episodes = torch.tensor(ours["episodes"])
    logprobs = start(episodes, use_cache=False).logits[:, -13:-1, :count].log_softmax(-1)
    (-float(ours["weight"]) * logprobs.gather(2, episodes[:, -12:, None]).sum()).backward()
    for key, weight in trained:
        own = moved.get_parameter(key)
        error = (own - (weight + weight.grad)[: len(own)]).abs().max()
        assert error < 1e-3 * weight.grad.abs().max() + 1e-6, key


@pytest.mark.parametrize("name", ["gpt_oss_mxfp4", "qwen3_5_moe", "gemma4"])
def test_a_merged_export_in_shards_holds_the_base_and_the_adapter(tmp_path, monkeypatch, name):
    monkeypatch.setattr(tensor_files, "SHARD_BYTES", 50_000)
    policy = open_policy(write_model(tmp_path / "base", name, TOKEN_COUNT), 2, lora_alpha=6)
    policy = policy.with_weights(jax.tree.map(lambda own: own * 0 + 0.5, policy.trainable))
    merged = open_policy(policy.save("merged", merge=True), 0)
    assert len(tensor_files.shard_names(tmp_path / "merged")) > 1
    assert len({file.stat().st_mode for file in (tmp_path / "merged").iterdir()}) == 1
    added = flat(merged.weights["params"]) - flat(policy.weights["params"])
    assert set(added.round(5)) == {0, 1.5}


@pytest.mark.parametrize("name", [*FAMILIES, *MULTIMODAL])
def test_a_config_that_leaves_keys_out_means_what_it_does_in_transformers(name):
    keys = SHAPE | {"num_hidden_layers": 14, "hidden_size": 128, "hidden_size_per_layer_input": 0}
    keys |= {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "num_experts": 8}
    keys |= {f"linear_{size}": 8 for size in ("num_key_heads", "num_value_heads", "key_head_dim")}
    keys |= {"linear_value_head_dim": 8, "linear_conv_kernel_dim": 4}
    keys |= {"layer_types": ["attention"] * 14} if "hybrid" in name else {}
    # As the Hub's Gemma configs write them.
    if "gemma" in name:
        keys |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "global_head_dim": 32}
    if "gemma3" in name:
        keys |= {"rope_scaling": {"rope_type": "linear", "factor": 8}, "sliding_window_pattern": 3}
        keys |= {"rope_theta": 5e5, "rope_local_base_freq": 7e3}
    keys = {"text_config": keys} if name in MULTIMODAL else keys
    ours = read_config(keys | {"model_type": name})
    filled = json.loads(AutoConfig.for_model(name, **keys).to_json_string(use_diff=False))
    assert ours == read_config(filled)


def test_a_pattern_of_layers_is_compiled_once():
    config = read_config(SHAPE | {"model_type": "gemma3_text", "num_hidden_layers": 62})
    assert [len(stack.layers) for stack in config.stacks] == [10] * 6 + [1] * 2
    assert sorted(n for stack in config.stacks for n in stack.layers) == list(range(62))


def test_frozen_experts_are_loaded_narrow_and_routers_exactly(tmp_path):
    policy = load_policy(write_model(tmp_path, "qwen3_5_moe"), compute_dtype="bfloat16")
    layer = policy.weights["params"]["layers"]["0"]
    assert layer["experts"]["down_proj"].itemsize == layer["in_proj_z"]["weight"].itemsize == 2
    assert layer["router"]["weight"].dtype == layer["conv1d"].dtype == np.float32
    assert not {"experts", "router", "gate_proj"} & set(policy.trainable["lora"]["layers"]["0"])


def test_a_tokenizer_may_exceed_the_model_only_by_tokens_that_no_prompt_can_hold(tmp_path):
    policy = load_policy(write_model(tmp_path / "a", "gemma3_text", TOKEN_COUNT - 1))
    assert policy.model.config.token_count == TOKEN_COUNT - 1
    assert max(policy.encode([{"role": "user", "content": "<|python_tag|>"}])) < TOKEN_COUNT - 1
    with pytest.raises(UserError, match="the tokenizer has 260 tokens"):
        load_policy(write_model(tmp_path / "b", "gemma3_text", TOKEN_COUNT - 2))


def test_mxfp4():
    blocks = np.zeros((1, 2, 16), np.uint8)
    blocks[0, :, 0] = 0xF1, 0x5A
    values = unpack_mxfp4(blocks, np.array([[127, 125]], np.uint8))
    assert values[0, [0, 1, 32, 33]].tolist() == [0.5, -6, -0.25, 0.75]


def alone(weights):
    return experts.Bank({name: own[None] for name, own in weights.items()}, 0)


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.sampled_from([0.01, 1, 100]))
def test_experts_get_all_their_tokens_however_uneven_the_routes(seed, skew):
    config, rng = reference_config("qwen3_moe"), np.random.default_rng(seed)
    shapes = {"gate_up_proj": (8, 32, 32), "down_proj": (8, 32, 16)}
    bank = {name: rng.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}
    x, scores = rng.normal(size=(100, 32)), rng.normal(size=(100, 8)) + skew * rng.normal(size=8)
    choices, shares = experts.route(config.experts, scores)
    gate, up = np.split(np.einsum("tkoi,ti->tko", bank["gate_up_proj"][choices], x), 2, axis=-1)
    inner = gate / (1 + np.exp(-gate)) * up
    expected = np.einsum("tkoi,tki,tk->to", bank["down_proj"][choices], inner, shares)
    mixed = jax.jit(experts.mix_experts, static_argnums=0)(config, alone(bank), x, choices, shares)
    assert np.abs(mixed - expected).max() < 1e-4


def test_an_expert_is_computed_only_for_its_own_tokens(monkeypatch):
    config, rng, rows = reference_config("qwen3_moe"), np.random.default_rng(0), []
    bank = {"gate_up_proj": np.ones((8, 32, 32)), "down_proj": np.ones((8, 32, 16))}
    monkeypatch.setattr(grouped, "linear", lambda x, w, _: rows.append(len(x)) or x @ w.T)
    with jax.disable_jit():
        routes = experts.route(config.experts, rng.normal(size=(256, 8)))
        experts.mix_experts(config, alone(bank), jax.numpy.ones((256, 32)), *routes)
    assert 2 * 256 <= sum(rows) / len(bank) < 1.4 * 2 * 256


def test_a_long_row_that_forgets_fast_and_then_slowly_keeps_its_precision():
    mixer, rng, length = Recurrence(1, 8, 2, 8, 4), np.random.default_rng(0), 1024
    log_decays = -rng.random((length, 2)) * np.where(np.arange(length) < 900, 60, 0.01)[:, None]
    columns = rng.normal(size=(length, 32)), rng.random((length, 2)), log_decays
    inputs = Recurring(*(own.astype(np.float32) for own in (*columns, rng.normal(size=(32, 4)))))
    state = {name: np.zeros(shape, np.float32) for name, shape in state_shapes(mixer).items()}
    outputs, _ = jax.jit(recur, static_argnums=0)(mixer, inputs, state, Branches.chain(length, 0))
    assert np.abs(outputs - reference_recurrence(mixer, inputs)).max() < 2e-5


@pytest.mark.parametrize("length", [1, 48, 96])
def test_the_triangular_solve_and_its_gradient_need_no_lapack(length):
    rng = np.random.default_rng(length)
    matrix = rng.normal(0, 0.1, (2, length, length)).astype(np.float32)
    right, probe = rng.normal(size=(2, 2, length, 3)).astype(np.float32)

    def scored(solve):
        return jax.jit(jax.value_and_grad(lambda *x: (solve(*x) * probe).sum(), (0, 1)))

    library = partial(jax.scipy.linalg.solve_triangular, lower=True, unit_diagonal=True)
    ours, theirs = (flat(scored(solve)(matrix, right)) for solve in (solve_lower, library))
    assert ours == pytest.approx(theirs, abs=1e-4)
    assert "lapack" not in scored(solve_lower).lower(matrix, right).as_text()
