import asyncio
from contextlib import closing
from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import only_on_a_cpu
from hypothesis import given, settings
from hypothesis import strategies as st
from random_models import FAMILIES, SHAPE, SMALL, SMALL_SHAPES, random_weights, reference_config

from mtrl_jax import RunError
from mtrl_jax.model.config import read_config
from mtrl_jax.model.placement import Placement
from mtrl_jax.model.reference import reference_logits
from mtrl_jax.records import Sampling
from mtrl_jax.sampling import decoder
from mtrl_jax.sampling.request import Request
from mtrl_jax.sampling.sampler import BatchingSampler
from mtrl_jax.sampling.shapes import ACCELERATOR_SHAPES
from mtrl_jax.sampling.weight_layout import WeightLayout

CAPACITY = 512
WEIGHTS, OTHER_WEIGHTS = random_weights(SMALL), random_weights(SMALL, "other")
full_forward = jax.jit(reference_logits, static_argnums=0)


def run(scenario, stop_ids=(), weights=WEIGHTS, shares_time=False, config=SMALL, drafts=0):
    sampler = BatchingSampler(config, stop_ids, CAPACITY, Placement.local(), drafts, shares_time)
    with closing(sampler):
        sampler.start(weights)
        return asyncio.run(scenario(sampler))


def assert_exact(sample, *model, **options):
    assert logprob_gaps(sample, *model, **options).max() < 2e-4


def logprob_gaps(sample, weights=WEIGHTS, temperature=1.0, config=SMALL):
    tokens = np.array([*sample.prompt_ids, *sample.ids])
    logits = np.asarray(full_forward(config, weights, np.pad(tokens, (0, CAPACITY - len(tokens)))))
    logits = logits[len(sample.prompt_ids) - 1 : len(tokens) - 1] / temperature
    expected = logits[np.arange(len(logits)), sample.ids] - np.log(np.exp(logits).sum(-1))
    return np.abs(expected - sample.logprobs)


def conversations(seed):
    """More tokens than the cache holds, so that some are evicted and some requests wait."""
    rng = np.random.default_rng(seed)
    shared = rng.integers(48, size=rng.integers(1, 300)).tolist()

    async def converse(sampler, member):
        prompt, samples = shared + [member % 3] * 20, []
        for turn in range(3):
            samples.append(
                await sampler.generate(prompt, Sampling(1 + member, 0.8), 3 * member + turn)
            )
            prompt = [*prompt, *samples[-1].ids, *[member] * 25]
        return samples

    async def scenario(sampler):
        episodes = await asyncio.gather(*(converse(sampler, member) for member in range(8)))
        return [sample for episode in episodes for sample in episode]

    return scenario


@settings(max_examples=6)
@given(st.integers(0, 10**6))
def test_cached_decoding_equals_the_full_forward_pass(seed):
    for sample in run(conversations(seed), drafts=seed % 2 * 8):
        assert_exact(sample, temperature=0.8)


@pytest.fixture(params=SMALL_SHAPES)
def one_shape(request, monkeypatch):
    """A CPU's way of running a pass, and an accelerator's, each with one size."""
    for name in ("CPU_SHAPES", "ACCELERATOR_SHAPES"):
        monkeypatch.setattr(decoder, name, SMALL_SHAPES[request.param])


@only_on_a_cpu
def test_a_cache_that_grows_gives_the_same_samples(monkeypatch):
    async def scenario(sampler):
        runner = sampler.decoders[0].runner
        before = len(runner.caches[0]["keys"])
        return await conversations(1)(sampler), (before, len(runner.caches[0]["keys"]))

    monkeypatch.setattr(decoder, "CPU_SHAPES", SMALL_SHAPES["cpu"])
    whole, pages = run(scenario)
    assert pages == (64, 64)
    monkeypatch.setattr(decoder, "CPU_SHAPES", replace(SMALL_SHAPES["cpu"], first_pages=25))
    assert run(scenario) == (whole, (25, 64))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_cached_decoding_equals_the_full_forward_pass(family, one_shape):
    weights = random_weights(config := reference_config(family))
    for seed in range(3):
        for sample in run(conversations(seed), weights=weights, config=config, drafts=4 * seed):
            assert_exact(sample, weights, 0.8, config)


@pytest.mark.parametrize("states", [3, pytest.param(8, marks=pytest.mark.slow)])
def test_a_recurrent_model_is_exact_however_few_states_it_may_keep(states, one_shape, monkeypatch):
    monkeypatch.setattr(decoder, "FEWEST_STATES", states)
    weights = random_weights(config := reference_config("qwen3_5_moe"))
    for sample in run(conversations(states), weights=weights, config=config):
        assert_exact(sample, weights, 0.8, config)


def test_recurrent_layers_share_prefixes_too(one_shape):
    weights, shared = random_weights(config := reference_config("qwen3_5_moe")), [*range(40)] * 4

    async def scenario(sampler):
        samples = []

        async def cost(*prompts, length=1):
            before = sampler.counts["computed"]
            turns = (sampler.generate(own, Sampling(length), n) for n, own in enumerate(prompts))
            samples.extend(await asyncio.gather(*turns))
            return sampler.counts["computed"] - before

        assert await cost(*[shared + [1] * 9, shared + [2] * 9] * 4, length=5) <= 160 + 18 + 8 * 4
        first = samples[0]
        assert await cost([*first.prompt_ids, *first.ids, 7, 7]) == 3  # the next turn
        assert await cost([*first.prompt_ids, 47, 47]) == 2  # a template dropped the reasoning
        assert await cost(shared + [3] * 9) == 9  # a later task
        # Where prompts part for the first time, the way there is computed once more.
        assert await cost(shared[:50] + [5] * 4) == 54
        assert await cost(shared[:50] + [6] * 4) == 4
        return samples

    for sample in run(scenario, weights=weights, config=config):
        assert_exact(sample, weights, config=config)


def test_the_accelerators_shapes_give_the_same(monkeypatch):
    monkeypatch.setattr(
        decoder, "CPU_SHAPES", replace(ACCELERATOR_SHAPES, token_counts=(128,), logit_counts=(128,))
    )
    for sample in run(conversations(0), drafts=16):
        assert_exact(sample, temperature=0.8)


def test_a_shared_prompt_and_earlier_turns_are_computed_once():
    async def scenario(sampler):
        prompt = list(range(40)) * 5
        group = await asyncio.gather(
            *(sampler.generate(prompt, Sampling(5), seed) for seed in range(8))
        )
        assert sampler.counts["computed"] <= 200 + 8 * 4
        assert sum(200 - sample.cached_tokens for sample in group) == 200
        later = await sampler.generate([*prompt, *group[0].ids, 1, 2], Sampling(1), 0)
        assert later.cached_tokens == 204

    run(scenario)


def test_the_cache_does_not_outlive_the_weights():
    async def scenario(sampler):
        first = await sampler.generate([1, 2, 3] * 9, Sampling(6), 0)
        sampler.publish(OTHER_WEIGHTS, 1)  # while the episode's tool runs
        return await sampler.generate([*first.prompt_ids, *first.ids, 4], Sampling(6), 1)

    warm = run(scenario)
    cold = run(
        lambda sampler: sampler.generate(warm.prompt_ids, Sampling(6), 1), weights=OTHER_WEIGHTS
    )
    assert (warm.ids, warm.logprobs, warm.version) == (cold.ids, cold.logprobs, 1)
    assert_exact(warm, OTHER_WEIGHTS)


def test_a_turn_that_spans_an_update_has_the_older_version():
    async def scenario(sampler):
        def publish_midway(ids):
            if len(ids) == 3:
                sampler.publish(OTHER_WEIGHTS, 1)

        return await sampler.generate([1, 2], Sampling(6), 0, publish_midway)

    sample = run(scenario)
    assert sample.version == 0
    assert_exact(
        type(sample)([1, 2, *sample.ids[:3]], sample.ids[3:], sample.logprobs[3:]), OTHER_WEIGHTS
    )


def test_every_stop_id_stops_and_is_kept():
    async def scenario(sampler):
        return await asyncio.gather(
            *(sampler.generate([1], Sampling(200, 3.0), seed) for seed in range(20))
        )

    samples = run(scenario, stop_ids={2, 7})
    assert {sample.ids[-1] for sample in samples} == {2, 7}
    assert not any({2, 7} & set(sample.ids[:-1]) for sample in samples)


def test_nothing_compiles_after_the_start(caplog):
    async def scenario(sampler):
        with jax.log_compiles():
            jax.config.update("jax_log_compiles", True)  # for the sampler's thread
            try:
                for count in (1, 9, 40, 150):
                    sampler.publish(OTHER_WEIGHTS, count)
                    sampling = Sampling(3, count / 10)
                    await asyncio.gather(
                        *(sampler.generate([n % 48], sampling, n) for n in range(count))
                    )
            finally:
                jax.config.update("jax_log_compiles", False)

    run(scenario, drafts=16)
    assert "XLA compilation" not in caplog.text


def test_broken_weights_fail_the_request_and_not_the_sampler():
    async def scenario(sampler):
        sampler.publish(jax.tree.map(lambda weight: weight * np.nan, WEIGHTS), 1)
        with pytest.raises(RunError, match="not finite"):
            await sampler.generate([1, 2], Sampling(3), 0)
        sampler.publish(WEIGHTS, 2)
        return await sampler.generate([3, 4], Sampling(3), 0)

    assert_exact(run(scenario))


def test_episodes_that_outgrow_the_cache_take_turns_rather_than_evict_each_other():
    shared, members, turns = [1] * 100, 8, 15
    playing = set(range(members))

    async def converse(sampler, member):
        prompt = [*shared, member]
        for turn in range(turns):
            sample = await sampler.generate(prompt, Sampling(4), member + 8 * turn, turn=turn)
            prompt = [*prompt, *sample.ids, *[member] * 6]
        playing.remove(member)
        sampler.expect(len(playing))
        assert_exact(sample)

    async def scenario(sampler):
        sampler.expect(members)
        await asyncio.gather(*(converse(sampler, member) for member in range(members)))
        return sampler.counts["computed"]

    distinct = len(shared) + members * turns * 10
    assert distinct > 2.5 * CAPACITY
    assert run(scenario) < 1.5 * distinct


def test_a_long_prompt_and_an_extreme_temperature_harm_no_neighbour(monkeypatch):
    monkeypatch.setattr("mtrl_jax.sampling.sampler.LONG_PREFILL", 100)

    async def scenario(sampler):
        long = asyncio.ensure_future(sampler.generate([1] * 480, Sampling(1, 2e-38), 0))
        await asyncio.sleep(0)
        short = await sampler.generate([2, 3], Sampling(1), 1)
        return short, long.done(), await long

    short, had_to_wait, long = run(scenario, shares_time=True)
    assert_exact(short)
    assert_exact(long)
    assert not had_to_wait


def test_a_joining_prompt_does_not_stall_a_reply_in_progress(one_shape):
    engine = decoder.Decoder(SMALL, CAPACITY, Placement.local())
    engine.load(WEIGHTS, 0)
    replying, joining = Request([1, 2], Sampling(9), 0), Request([3] * 300, Sampling(1), 1)
    engine.step([replying])
    for _ in range(3):
        engine.step([joining, replying])
    assert (len(replying.logprobs), joining.cached.length) == (4, 3 * 63)
    assert_exact(replying.sample())


@only_on_a_cpu
@pytest.mark.parametrize(("stored", "read"), [("float32", "float32"), ("uint16", "bfloat16")])
def test_a_layers_weights_are_views_of_the_stack_that_need_no_conversion(stored, read):
    params = jax.tree.map(lambda array: array.astype(stored), WEIGHTS["params"])
    params = Placement.local().put(params)
    layers = WeightLayout(SMALL, Placement.local()).of({"params": params}).layers
    stack = np.asarray(params["layers"]["q_proj"]["weight"])
    for number, layer in enumerate(layers):
        view = layer["params"]["q_proj"]["weight"]
        assert np.shares_memory(np.asarray(view), stack[number])
        assert view.dtype == read


def test_layers_that_stay_in_their_stack_give_the_same(one_shape, monkeypatch):
    monkeypatch.setattr(Placement, "on_cpu", False)
    monkeypatch.setattr(Placement, "memory", 0)
    assert_exact(run(lambda sampler: sampler.generate([1, 2, 3] * 9, Sampling(6), 0)))


@pytest.mark.parametrize("family", FAMILIES)
def test_joined_projections_give_the_same(family, one_shape, monkeypatch):
    monkeypatch.setattr(Placement, "memory", 1 << 40)
    weights = random_weights(config := reference_config(family))

    async def scenario(sampler):
        assert sampler.decoders[0].runner.weights.layers[0]["joined"]
        return await sampler.generate([1, 2, 3] * 9, Sampling(6), 0)

    assert_exact(run(scenario, weights=weights, config=config), weights, config=config)


@pytest.mark.parametrize("kv_heads", [pytest.param(1, marks=pytest.mark.slow), 8])
def test_bfloat16_is_close(kv_heads, one_shape):
    config = read_config(SHAPE | {"model_type": "llama", "num_key_value_heads": kv_heads})
    weights, rounded = random_weights(config), replace(config, dtype="bfloat16")
    samples = run(conversations(0), weights=weights, config=rounded)
    gaps = np.concatenate([logprob_gaps(sample, weights, 0.8, config) for sample in samples])
    assert gaps.max() < 0.3 and 0 < gaps.mean() < 0.03
