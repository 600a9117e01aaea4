"""The policy that an evaluation or a check plays."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mtrl_jax.diagnostics import metrics
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.errors import RunError, UserError
from mtrl_jax.io.display import Display
from mtrl_jax.io.http_client import Endpoint, public_part
from mtrl_jax.recipe import PYTHON_OBJECT, Recipe
from mtrl_jax.records import Group, Metrics, Sampling, Task
from mtrl_jax.rollouts.collector import Rollouts, find_agent
from mtrl_jax.rollouts.responders import EndpointResponder
from mtrl_jax.runs.folder import RunFolder


@dataclass
class Candidate:
    """A model, a run, or a model behind a URL."""

    name: str
    recipe: Recipe
    subject: Any = None
    endpoint: Endpoint | None = None

    @classmethod
    def open(
        cls,
        env: Any,
        model: str | None,
        run: str | Path | None,
        endpoint: str | None,
        api_key_variable: str | None,
        checkpoint: int | str | None,
        keys: dict[str, Any],
    ) -> "Candidate":
        keys = _env_keys(env, run, keys) | keys
        if endpoint and not run:
            server = Endpoint(endpoint, model, api_key_variable)
            return cls(model or public_part(server.url), Recipe().updated(**keys), endpoint=server)
        if api_key_variable:
            raise UserError("--api-key-variable needs --endpoint.")
        if endpoint or not (model or run):
            raise UserError("Give one of --model, --run and --endpoint.")
        from mtrl_jax.training.policy import PolicySource

        subject = PolicySource.open(model, run, checkpoint, keys)
        return cls(subject.name, subject.recipe, subject)

    @contextmanager
    def policy(self, at_start: bool = False) -> Iterator[tuple[Any, Any]]:
        """The policy, and its sampler if it has one. `at_start` gives a run's step 0."""
        if self.endpoint:
            yield EndpointResponder(self.endpoint), None
            return
        subject = replace(self.subject, steps=[0]) if at_start else self.subject
        with subject.model.sampling(subject.weights()) as pair:
            yield pair

    def play(
        self,
        recipe: Recipe,
        mixture: Mixture,
        tasks: Sequence[Task],
        decodings: Mapping[str, tuple[int, Sampling]],
        display: Display,
        at_start: bool = False,
    ) -> tuple[dict[str, list[Group]], Metrics]:
        """The episodes of each decoding, and the tokens that they used."""
        agent, size = find_agent(recipe, mixture), sum(size for size, _ in decodings.values())
        with (
            self.policy(at_start) as (policy, sampler),
            Rollouts(recipe, mixture, policy, agent) as rollouts,
            display.bar("Starting policy" if at_start else "Rollouts", len(tasks) * size),
        ):
            if sampler and not recipe.agent:
                rollouts.runner.on_active = sampler.expect
            rollouts.on_tick = lambda: display.update(rollouts.runner.delivered)
            played = {}
            for way, decoding in decodings.items():
                played[way] = rollouts.run(tasks, *decoding, "val")
                episodes = metrics.flatten(played[way])
                if not any(e.turns and (e.reward or e.score) for e in episodes):
                    raise RunError(
                        f"All {len(episodes)} rollouts failed. The first cause: {episodes[0].error}"
                    )
        return played, metrics.usage_metrics(recipe, policy.usage)


def _env_keys(env: Any, run: str | Path | None, given: dict[str, Any]) -> dict[str, Any]:
    """A run's agent and task limit do not carry over, nor its settings for other tasks."""
    keys = {"env": env, "agent": None, "max_eval_tasks": None}
    keys |= {"dataset": None, "validation_dataset": None}
    if run:
        saved, asked = RunFolder(run).recipe(), Recipe().updated(**keys | given)
        same = (saved.dataset or saved.env) == (asked.dataset or asked.env)
        for key in ("replay_file", "warm_start_tool_order", "reward", "scorer"):
            if not same or getattr(saved, key) == PYTHON_OBJECT:
                keys[key] = getattr(asked, key)
    return keys
