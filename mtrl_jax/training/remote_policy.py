"""A policy that inference servers sample, held to the learner's own log-probs."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from mtrl_jax.errors import UserError, describe
from mtrl_jax.model import hosts
from mtrl_jax.model.adapters import write_adapter
from mtrl_jax.model.transformer import Weights
from mtrl_jax.records import Sampling
from mtrl_jax.rollouts.responders import ModelResponder
from mtrl_jax.sampling.remote import RemoteSampler
from mtrl_jax.settings import RolloutSettings
from mtrl_jax.training.policy import Policy

PROBE = [{"role": "user", "content": "Tell a story."}]
PROBE_TOKENS = 32
MAX_GAP = 0.1
"""Mean, in nats. Rounding to bfloat16 makes about a tenth of it."""
TEST_ADAPTER_GAP = 5 * MAX_GAP
"""How far from the base model the adapter is with which the servers are tested."""
TEST_ADAPTER_SCALES = [0.02 * 2**n for n in range(12)]


class Probe(NamedTuple):
    """What one server sampled."""

    server: str
    prompt: list[int]
    ids: list[int]
    logprobs: list[float]


@contextmanager
def responding_remotely(policy: Policy, settings: RolloutSettings) -> Iterator[ModelResponder]:
    if settings.sampling_top_p < 1:
        raise UserError(
            "sampler_url needs sampling_top_p=1, since vLLM's log-probs follow the cut."
        )
    model = policy.model
    folder = Path(settings.sampler_adapter_dir or tempfile.gettempdir()).expanduser().absolute()
    hooks = partial(_write, policy), partial(_check, policy)
    tokens = model.config.token_count
    sampler = RemoteSampler(settings.sampler_url, tokens, policy.stop_ids, folder, *hooks)
    with closing(sampler):
        sampler.require_servers(model.window)
        sampler.load(policy.weights, policy.version)
        probes = _check(policy, sampler, policy.weights, needs_all=True)
        if "lora" in policy.weights:
            _require_adapters_applied(policy, sampler, probes[0])
            sampler.load(policy.weights, policy.version)
        yield ModelResponder(model.chat, sampler, model.window)


def _write(first: Policy, weights: Weights, folder: Path) -> bool:
    if "lora" not in weights:
        if weights is not first.weights:
            raise UserError("sampler_url takes new weights only as an adapter. Set a lora_rank.")
        return False
    try:
        folder.mkdir(parents=True)
        write_adapter(folder, first.model, weights["lora"], str(first.recipe.model_name_or_path))
    except Exception as error:  # safetensors has its own for a full disk
        shutil.rmtree(folder, ignore_errors=True)
        raise UserError(f"Cannot write to sampler_adapter_dir: {describe(error)}") from error
    return True


def _check(
    first: Policy, sampler: RemoteSampler, weights: Weights, needs_all: bool = False
) -> list[Probe]:
    """Refuse a server that would make the learner train on wrong ratios."""
    # Far from 1, so that log-probs which ignore the temperature stand out.
    policy = replace(first, weights=weights, temperature=1 if first.temperature == 1 else 0.5)
    probes = _probe(policy, sampler, needs_all)
    for probe in probes:
        gap = _gap(_score(policy, probe), probe.logprobs)
        if policy.temperature != 1 and gap > MAX_GAP / 10:
            untempered = _gap(_score(replace(policy, temperature=1), probe), probe.logprobs)
            if untempered < min(gap / 2, MAX_GAP):
                raise UserError(
                    f"The log-probs of {probe.server} ignore the temperature. Start vLLM with "
                    "--logprobs-mode processed_logprobs."
                )
        if not gap <= MAX_GAP:
            raise UserError(
                f"The log-probs of {probe.server} differ from this policy's by {gap:.2g} a token, "
                f"and at most {MAX_GAP} is allowed. Serve {first.recipe.model_name_or_path} there, "
                f"without quantization. For vLLM, set --dtype {policy.model.config.dtype} and "
                "--generation-config vllm."
            )
    return probes


def _require_adapters_applied(first: Policy, sampler: RemoteSampler, earlier: Probe) -> None:
    """A new adapter is too near zero to show that a server ignores it, or some of its modules."""
    base = _with_random_adapter(replace(first, temperature=1), scale=0)
    base_logprobs = _score(base, earlier)
    # The smallest that is far enough, since a larger one would magnify the servers' rounding.
    for scale in TEST_ADAPTER_SCALES:
        adapted = _with_random_adapter(base, scale)
        if _gap(_score(adapted, earlier), base_logprobs) >= TEST_ADAPTER_GAP:
            break
    sampler.load(adapted.weights, first.version)
    for probe in _probe(adapted, sampler, needs_all=True):
        expected = _score(adapted, probe)
        gap, effect = _gap(expected, probe.logprobs), _gap(expected, _score(base, probe))
        if not gap <= max(MAX_GAP, effect / 4):
            raise UserError(
                f"{probe.server} accepts adapters, but does not apply them in full. A test adapter "
                f"moves the log-probs by {effect:.2g} a token, and the server's are {gap:.2g} off. "
                "Check that it supports LoRA on all linear layers of this model."
            )


def _with_random_adapter(policy: Policy, scale: float) -> Policy:
    """It adds about `scale` times the size of a layer's input to that layer's output."""
    config, rng = policy.model.config, np.random.default_rng(0)
    lora = {}
    for path, matrix in flatten_dict(policy.weights["lora"]).items():
        size = 1 if path[-1] == "A" else scale * config.lora_rank / config.lora_alpha
        inputs = matrix.shape[-1]
        lora[path] = rng.normal(0, size / inputs**0.5, matrix.shape).astype(matrix.dtype)
    adapter = policy.model.placement.put({"lora": unflatten_dict(lora)})
    return replace(policy, weights=policy.weights | adapter)


def _probe(policy: Policy, sampler: RemoteSampler, needs_all: bool) -> list[Probe]:
    prompt = policy.encode(PROBE)[-(policy.model.window // 2) :]
    sampling = Sampling(min(PROBE_TOKENS, policy.model.window // 2), policy.temperature)
    samples = sampler.probe(prompt, sampling, needs_all)
    replies = [(server, sample.ids, sample.logprobs) for server, sample in samples.items()]
    # Hosts score together, so each needs the others' replies.
    return [
        Probe(server, prompt, ids, logprobs)
        for share in hosts.gather(replies)
        for server, ids, logprobs in share
    ]


def _score(policy: Policy, probe: Probe) -> np.ndarray:
    return policy.logprobs([probe.prompt + probe.ids])[0][-len(probe.ids) :]


def _gap(expected: np.ndarray, logprobs: np.ndarray | list[float]) -> float:
    return float(np.abs(expected - logprobs).mean())
