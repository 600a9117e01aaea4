"""A policy that inference servers sample, held to the learner's own log-probs."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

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


@contextmanager
def responding_remotely(policy: Policy, settings: RolloutSettings) -> Iterator[ModelResponder]:
    if settings.sampling_top_p < 1:
        raise UserError(
            "sampler_url needs sampling_top_p=1, since vLLM's log-probs follow the cut."
        )
    model = policy.model
    folder = Path(settings.sampler_adapter_dir or tempfile.gettempdir()).expanduser().absolute()
    hooks = partial(_write, policy), partial(_check, policy)
    with closing(RemoteSampler(settings.sampler_url, policy.stop_ids, folder, *hooks)) as sampler:
        sampler.require_servers(model.window)
        sampler.publish(policy.weights, policy.version)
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


def _check(first: Policy, sampler: RemoteSampler, weights: Weights) -> None:
    """Refuse a server that would make the learner train on wrong ratios."""
    # Far from 1, so that log-probs which ignore the temperature stand out.
    policy = replace(first, weights=weights, temperature=1 if first.temperature == 1 else 0.5)
    prompt = policy.encode(PROBE)[-(policy.model.window // 2) :]
    sampling = Sampling(min(PROBE_TOKENS, policy.model.window // 2), policy.temperature)
    own = [(name, s.ids, s.logprobs) for name, s in sampler.probe(prompt, sampling).items()]
    # Hosts score together, so each needs the others' replies.
    for name, ids, logprobs in (reply for share in hosts.gather(own) for reply in share):
        gap = _gap(policy, prompt, ids, logprobs)
        if policy.temperature != 1 and gap > MAX_GAP / 10:
            untempered = _gap(replace(policy, temperature=1), prompt, ids, logprobs)
            if untempered < min(gap / 2, MAX_GAP):
                raise UserError(
                    f"The log-probs of {name} ignore the temperature. Start vLLM with "
                    "--logprobs-mode processed_logprobs."
                )
        if not gap <= MAX_GAP:
            raise UserError(
                f"The log-probs of {name} differ from this policy's by {gap:.2g} a token, and at "
                f"most {MAX_GAP} is allowed. Serve {first.recipe.model_name_or_path} there, "
                f"without quantization. For vLLM, set --dtype {policy.model.config.dtype} and "
                "--generation-config vllm."
            )


def _gap(policy: Policy, prompt: list[int], ids: list[int], logprobs: list[float]) -> float:
    if not all(0 <= token < policy.model.config.token_count for token in ids):
        return np.inf
    return float(np.abs(policy.logprobs([prompt + ids])[0][-len(ids) :] - logprobs).mean())
