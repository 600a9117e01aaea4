"""The policy that an evaluation or a check plays."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtrl_jax.diagnostics import metrics
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.errors import RunError, UserError
from mtrl_jax.io.display import Display
from mtrl_jax.io.http_client import Endpoint, public_part
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Group, Metrics, Sampling, Task
from mtrl_jax.rollouts.agent import Agent
from mtrl_jax.rollouts.collector import Collector
from mtrl_jax.rollouts.responders import EndpointResponder
from mtrl_jax.rollouts.runner import EpisodeRunner
from mtrl_jax.runs.folder import RunFolder
from mtrl_jax.serving.agents import find_agent

if TYPE_CHECKING:  # an endpoint needs no JAX
    from mtrl_jax.training.sources import PolicySource


@dataclass
class Examinee:
    """A model, a run, or a model behind a URL."""

    name: str
    recipe: Recipe
    source: "PolicySource | None" = None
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
    ) -> "Examinee":
        keys = RunFolder(run).recipe().keys_for_playing(env, keys) if run else {"env": env} | keys
        if endpoint and not run:
            server = Endpoint(endpoint, model, api_key_variable)
            return cls(model or public_part(server.url), Recipe().updated(**keys), endpoint=server)
        if api_key_variable:
            raise UserError("--api-key-variable needs --endpoint.")
        if endpoint or not (model or run):
            raise UserError("Give one of --model, --run and --endpoint.")
        from mtrl_jax.training.sources import PolicySource

        source = PolicySource.open(model, run, checkpoint, keys)
        return cls(source.name, source.recipe, source)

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
            self._collector(recipe, mixture, agent, display, at_start) as collector,
            display.bar("Starting policy" if at_start else "Rollouts", len(tasks) * size),
        ):
            played = {}
            for way, decoding in decodings.items():
                played[way] = collector.play(tasks, *decoding, "val")
                episodes = metrics.flatten(played[way])
                if not any(e.turns and (e.reward or e.score) for e in episodes):
                    raise RunError(
                        f"All {len(episodes)} rollouts failed. The first cause: {episodes[0].error}"
                    )
        return played, metrics.usage_metrics(recipe, collector.usage)

    def _collector(
        self, recipe: Recipe, mixture: Mixture, agent: Agent, display: Display, at_start: bool
    ) -> AbstractContextManager[Collector]:
        def show(runner: EpisodeRunner) -> None:
            display.update(runner.delivered)

        if self.endpoint:
            responder = EndpointResponder(self.endpoint, recipe.chat_template_kwargs)
            return Collector(recipe, mixture, responder, agent, None, show)
        from mtrl_jax.training.collecting import collecting

        assert self.source
        source = replace(self.source, steps=[0]) if at_start else self.source
        return collecting(source.load(), recipe, mixture, agent, on_tick=show)
