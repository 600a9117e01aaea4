"""A model with its weights: what is scored, sampled from, trained and saved."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import jax
import numpy as np

from mtrl_jax.algorithms.batch import Batch
from mtrl_jax.chat.messages import clean_messages, clean_tools
from mtrl_jax.errors import UserError
from mtrl_jax.io.files import unused_folder
from mtrl_jax.model import runtime
from mtrl_jax.model.loading import Model
from mtrl_jax.model.saving import save_policy
from mtrl_jax.model.transformer import Weights, split_trainable
from mtrl_jax.recipe import SCRATCH, Recipe
from mtrl_jax.records import Episode, Message, Sample, ToolSchema
from mtrl_jax.rollouts.responders import ModelResponder
from mtrl_jax.runs.folder import RunFolder
from mtrl_jax.sampling.sampler import BatchingSampler
from mtrl_jax.training import device_check
from mtrl_jax.training.passes import Passes

Scored = Sequence[Sequence[int] | np.ndarray | Episode]


@dataclass(frozen=True, eq=False)
class Policy:
    """`load_policy` makes one. It never changes: a learner replaces it."""

    model: Model = field(repr=False)
    recipe: Recipe = field(repr=False)
    """Its keys are the defaults of `open_collector` and `build_batch`."""
    weights: Weights = field(repr=False)
    """`params`, and `lora` if it has an adapter."""
    passes: Passes = field(repr=False)
    temperature: float
    """At which it is sampled, scored and trained."""
    version: int = 0
    """Rises with each change of the weights. Samples record it."""
    run: RunFolder | None = field(default=None, repr=False)
    passed_checks: set[object] = field(default_factory=set, repr=False)

    @classmethod
    def of(
        cls, model: Model, recipe: Recipe, weights: Weights, run: RunFolder | None = None
    ) -> Self:
        passes = Passes(model.config, model.placement, recipe.micro_batch_tokens)
        # A greedy sampler records the log-probs of temperature 1.
        return cls(
            model, recipe, model.placement.put(weights), passes, recipe.temperature or 1, 0, run
        )

    @property
    def trainable(self) -> Weights:
        """The adapter, or without one all the weights."""
        return split_trainable(self.weights)[0]

    @property
    def stop_ids(self) -> Collection[int]:
        """Those at which its samplers end a turn."""
        return () if self.recipe.sampling_ignore_eos else self.model.chat.stop_ids

    def with_weights(self, trainable: Weights) -> Self:
        if jax.tree.map(np.shape, trainable) != jax.tree.map(np.shape, self.trainable):
            raise UserError("The weights should have the names and shapes of policy.trainable.")
        return replace(self, weights=self.weights | trainable, version=self.version + 1)

    def encode(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> list[int]:
        """The ids of the prompt that asks for the next reply."""
        return self.model.chat.encode_prompt(clean_messages(messages), clean_tools(list(tools)))

    def decode(self, ids: Sequence[int]) -> str:
        return self.model.chat.tokenizer.decode(list(ids))

    def logprobs(self, sequences: Scored) -> list[np.ndarray]:
        """For a list of ids, those of all but the first. For an episode, those of its replies."""
        return self._score_each(sequences, with_entropy=False)

    def entropies(self, sequences: Scored) -> list[np.ndarray]:
        """In nats, of the distributions that `logprobs` reads."""
        return self._score_each(sequences, with_entropy=True)

    def score(self, batch: Batch, with_entropy: bool = False) -> np.ndarray:
        """The log-probs of a batch's tokens, and their entropies or else 0: [2, tokens]."""
        self.check_device(device_check.check_scores)
        return self.passes.forward(self.weights, batch.sequences, self.temperature, with_entropy)

    def check_device(self, check: Callable[[Model, Weights, Passes], None]) -> None:
        """On an accelerator, runs a check once for this policy and those that it becomes."""
        if device_check.is_needed() and check not in self.passed_checks:
            check(self.model, self.weights, self.passes)
            self.passed_checks.add(check)

    def save(self, out: str | Path, *, merge: bool = False) -> Path:
        """Write a PEFT adapter; or a whole model, with `merge` or if there is no adapter."""
        out, name = unused_folder(out), self.recipe.model_name_or_path
        base = str(self.model.folder) if name == SCRATCH else name
        adapter_of = base if "lora" in self.weights and not merge else None
        save_policy(out, self.model, self.weights, self.recipe.temperature, adapter_of)
        return out

    @contextmanager
    def responding(self, shares_time: bool = False) -> Iterator[ModelResponder]:
        model = self.model
        sampler = BatchingSampler(
            model.config,
            self.stop_ids,
            model.cache_tokens,
            model.placement,
            self.recipe.draft_tokens,
            shares_time,
        )
        with closing(sampler):
            sampler.start(self.weights, self.version)
            if device_check.is_needed():
                device_check.check_sampler(model, self.weights, sampler.decoders[0])
                sampler.publish(self.weights, self.version)  # which empties the cache
            with nullcontext() if model.placement.on_cpu else runtime.frozen_heap():
                yield ModelResponder(model.chat, sampler, model.window)

    def _score_each(self, sequences: Scored, with_entropy: bool) -> list[np.ndarray]:
        samples = [self._samples(own, number) for number, own in enumerate(sequences)]
        scores = self.score(Batch.of_samples(samples), with_entropy)[int(with_entropy)]
        ends = np.cumsum([sum(len(sample.ids) for sample in own) for own in samples], dtype=int)
        return np.split(scores, ends)[:-1]

    def _samples(self, sequence: object, number: int) -> Sequence[Sample]:
        if isinstance(sequence, Episode):
            if len(sequence.samples) < len(sequence.turns):
                raise UserError(f"Episode {number} has no token ids: no model of ours played it.")
            for sample in sequence.samples:
                self._check([*sample.prompt_ids, *sample.ids], number)
            return sequence.samples
        first, *rest = self._check(sequence, number) or [0]
        return [Sample([first], rest, [0.0] * len(rest))] if rest else []

    def _check(self, sequence: object, number: int) -> list[int]:
        ids, tokens = np.asarray(sequence), self.model.config.token_count
        if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
            raise UserError("Give a list of episodes, or a list of lists of token ids.")
        if len(ids) > self.model.window:
            raise UserError(
                f"Sequence {number} has {len(ids)} tokens, and max_sequence_length is "
                f"{self.model.window}."
            )
        if len(unknown := ids[(ids < 0) | (ids >= tokens)]):
            raise UserError(
                f"Sequence {number} has the id {unknown[0]}. There are {tokens} tokens."
            )
        return ids.tolist()
