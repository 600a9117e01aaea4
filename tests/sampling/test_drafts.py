"""Speculative decoding changes how many passes a reply takes, and never the reply."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_models import SMALL, SMALL_SHAPES, random_weights, reference_config

from mtrl_jax.model.placement import Placement
from mtrl_jax.records import Sampling
from mtrl_jax.sampling.decoder import Decoder
from mtrl_jax.sampling.drafter import Drafter, as_text
from mtrl_jax.sampling.request import Request

each_way = pytest.mark.parametrize("way", SMALL_SHAPES)


def open_decoder(way, drafts, config=SMALL, capacity=2048, **shapes):
    shapes = replace(SMALL_SHAPES[way], **shapes)
    decoder = Decoder(config, capacity, Placement.local(), drafts, shapes)
    decoder.load(random_weights(config), 0)
    return decoder


def generate(decoder, prompts, sampling, stop_ids=(), watch=None):
    requests = [Request(p, sampling, seed, stop_ids, watch) for seed, p in enumerate(prompts)]
    while running := [request for request in requests if not request.done]:
        decoder.step(running)
    return [request.sample() for request in requests]


@each_way
@pytest.mark.parametrize("family", ["llama", pytest.param("gpt_oss", marks=pytest.mark.slow)])
@settings(max_examples=8)
@given(
    seed=st.integers(0, 10**6),
    temperature=st.sampled_from([0, 0.2, 0.4, 1]),
    capacity=st.sampled_from([96, 2048]),
)
def test_the_same_seeds_give_the_same_tokens(way, family, seed, temperature, capacity):
    rng, config = np.random.default_rng(seed), reference_config(family)
    shared = rng.integers(48, size=rng.integers(1, 50)).tolist()
    prompts = [shared + [n % 3] * (n % 3) for n in range(9)]
    asked = prompts, Sampling(30, temperature, 0.9), {seed % 48}, lambda ids: ids[-2:] == [5, 5]
    plain = generate(open_decoder(way, 0, config, steps=1), *asked)
    drafting = open_decoder(way, 8, config, capacity)
    for _ in range(2):  # the second time, it knows the replies
        for sample, expected in zip(generate(drafting, *asked), plain, strict=True):
            assert sample.ids == expected.ids
            assert sample.logprobs == pytest.approx(expected.logprobs, abs=2e-4)
            assert sample.entropy == pytest.approx(expected.entropy, abs=2e-3)


@each_way
def test_a_reply_that_was_seen_before_takes_few_passes_and_is_computed_once(way):
    decoder, prompts = open_decoder(way, 7), [[1, 2, 3]] * 8
    generate(decoder, prompts, Sampling(48, 0))
    decoder.counts.clear()
    generate(decoder, prompts, Sampling(48, 0))
    assert decoder.counts["sampled"] == 8 * 48
    assert decoder.counts["sampled"] / decoder.counts["passes"] > 4
    assert decoder.counts["computed"] < 1.5 * 48


def test_drafts_back_off_where_they_fail():
    drafter, rng, lengths = Drafter(), np.random.default_rng(0), []
    tokens = rng.integers(48, size=500).tolist()
    for token in rng.integers(48, size=200).tolist():
        draft = drafter.propose(as_text(tokens), 16, 0.2, ())
        lengths.append(sum(guess.chance >= 0.2 for guess in draft))
        drafter.score(draft, [token])
        tokens.append(token)
    assert lengths[0] > 0 and sum(lengths[100:]) < 5


def test_a_draft_copies_from_the_prompt_and_ends_before_a_stop():
    context = as_text([7, 0xD800, 200_000, 9, 2, 1, 7])
    assert [guess.token for guess in Drafter().propose(context, 16, 0, {2})] == [0xD800, 200_000, 9]


@each_way
@pytest.mark.parametrize(
    "family",
    ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gpt_oss", "qwen3_5_moe"))],
)
def test_a_pass_takes_two_launches_and_one_read(way, family, monkeypatch):
    launches, reads, jit = [], [], Placement.jit

    def counting(self, function, *static, **options):
        program = jit(self, function, *static, **options)
        return lambda *inputs: (launches.append(function.__name__), program(*inputs))[1]

    monkeypatch.setattr(Placement, "jit", counting)
    monkeypatch.setattr(jax, "device_get", lambda array: (reads.append(1), np.asarray(array))[1])
    decoder = open_decoder(way, 4, reference_config(family))
    requests = [Request([n] * 40, Sampling(20), n) for n in range(4)]
    passes = 0
    while running := [request for request in requests if not request.done]:
        launches.clear(), reads.clear()
        decoder.step(running)
        assert launches in (["extend_padded"], ["extend_padded", "draw"], ["decode_steps"])
        assert len(reads) == (launches != ["extend_padded"])
        passes += 1
    takes_steps = way == "accelerator" and family != "qwen3_5_moe"
    assert (passes < 12) == takes_steps
