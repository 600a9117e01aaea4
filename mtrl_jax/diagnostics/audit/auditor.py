"""The order of an audit, and what its parts hand to each other."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mtrl_jax.diagnostics import metrics
from mtrl_jax.diagnostics.audit import baseline, data, results, reward, tools
from mtrl_jax.diagnostics.scorecard import scorecard
from mtrl_jax.envs.environment import SPLITS, Script
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.envs.values import to_json
from mtrl_jax.errors import UserError
from mtrl_jax.io.user_code import forget_files
from mtrl_jax.recipe import Recipe
from mtrl_jax.records import Episode, Finding, Group, Task
from mtrl_jax.rollouts.agent import tool_agent
from mtrl_jax.rollouts.collector import Collector
from mtrl_jax.rollouts.responders import scripted_responder

SAMPLED_TASKS = 24
OPENED_TRAINING_TASKS = 200


class Audit:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.mixture = recipe, _load(recipe)
        if len(self.mixture.parts) > 1:
            raise UserError("Check the environments of a mixture one at a time.")
        (self.environment,) = self.mixture.parts.values()
        self.figures: dict[str, Any] = {}
        # The test tasks stay unseen, since what is found here shapes the reward and the recipe.
        tasks = self.mixture.tasks("train") or self.mixture.tasks("all")
        count = min(len(tasks), recipe.max_eval_tasks or SAMPLED_TASKS)
        self.tasks = random.Random(recipe.seed).sample(tasks, count)
        self._probes: tools.Probes = []
        self._full_rewards = [math.inf] * count

    def of_data(self) -> Iterator[Finding]:
        tasks, splits = (
            self.mixture.tasks("all"),
            {name: self.mixture.tasks(name) for name in SPLITS},
        )
        fields = list(dict.fromkeys(name for task in tasks for name in task.labels))
        self.figures |= {
            "tasks": len(tasks),
            "splits": {name: len(own) for name, own in splits.items()},
            "input_columns": list(self.environment.input_columns) or ["prompt"],
            "output_columns": fields,
            "constant_answer": None,
            "constant_success": None,
            "no_tools_success": None,
            "score_is_reward": reward.scorer_is_reward(self.environment),
        }
        yield from data.leaks(self.mixture)
        yield from reward.scorer_findings(self.environment)
        if not self.environment.score:
            message = "There is no independent score, so a hacked reward would go unnoticed."
            yield Finding("warning", "no_score", f"{message} Label the tasks, or give `score`.")
        if labelled := [task for task in tasks if task.labels]:
            answer, constant = data.commonest_labels(labelled)
            predicted, cue = data.predict_without_tools(labelled)
            self.figures |= {
                "constant_answer": to_json(answer),
                "constant_success": constant,
                "no_tools_success": predicted,
            }
            yield from data.label_findings(labelled, constant)
            yield from data.tools_not_needed(constant, predicted, cue)
            yield from data.example_mismatch(self.environment, fields)

    def of_tools(self) -> Iterator[Finding]:
        def probe(mixture: Mixture) -> tools.Probes:
            (environment,) = mixture.parts.values()
            with self._scripted(lambda *_: "") as collector:
                return collector.loop.wait(
                    collector.loop.start(tools.probe_tools(self.recipe, environment, self.tasks))
                )

        def start_afresh() -> tools.Probes:
            forget_files()
            return probe(_load(self.recipe))

        self._probes = probe(self.mixture)
        self.figures["tools"] = sorted(
            {p.call.name for _, sequence in self._probes for p in sequence}
        )
        findings = list(tools.tool_findings(self._probes, start_afresh))
        yield from findings
        yield from results.label_leaks(self.environment, self._probes)
        if not findings and results.can_be_predicted(self.environment, self._probes):
            tasks = self.mixture.tasks("train")[: results.TASKS_TO_PREDICT]
            with self._scripted(lambda *_: "") as collector:
                visits = collector.loop.wait(
                    collector.loop.start(tools.visit(self.recipe, self.environment, tasks))
                )
            yield from results.unpredictable_labels(visits) if len(visits) >= 40 else ()

    def of_openings(self) -> Iterator[Finding]:
        """A game's puzzle is not in its task, so only opening the worlds shows an overlap."""

        def open_some(tasks: Sequence[Task], count: int) -> dict[str, str]:
            sample = random.Random(self.recipe.seed).sample(tasks, min(len(tasks), count))
            with self._scripted(lambda *_: "") as collector:
                return collector.loop.wait(
                    collector.loop.start(tools.openings(self.recipe, self.environment, sample))
                )

        held_out = open_some(self.mixture.tasks("val") + self.mixture.tasks("test"), SAMPLED_TASKS)
        if held_out:
            trained = open_some(self.mixture.tasks("train"), OPENED_TRAINING_TASKS)
            yield from data.repeated_openings(trained, held_out)

    def of_reward(self) -> Iterator[Finding]:
        if not self.environment.reward:
            message = (
                "There is no reward. Label the tasks, give `reward`, or let an agent report it."
            )
            yield Finding("warning", "no_reward", message)
            return
        calls = {
            task.id: [probe.call for probe in sequence if probe.fresh[0].kind == "result"]
            for task, sequence in self._probes
        }
        working = {task: own[0] for task, own in calls.items() if own}
        scripts = reward.honest_policies(self.environment)
        hung = any(p.fresh[-1].kind == "hung" for _, sequence in self._probes for p in sequence)
        honest = self._play(
            {n: s for n, s in scripts.items() if not hung or n not in self.environment.policies}
        )
        honest = {name: own for name, own in honest.items() if not _was_refused(own)}
        idle = reward.cheap_policies(self.environment, working)
        cheap = self._play(idle)
        played = list((honest | cheap).values())
        if any(len(episode.turns) > 1 for episode in cheap[reward.AT_ONCE]):  # the world answered
            played += self._play({"again": idle[reward.AT_ONCE]}).values()
        self._full_rewards = reward.full_rewards(honest, len(self.tasks))
        self.figures["policies"] = {
            name: {
                key: metrics.episode_metrics(episodes).get(metric)
                for key, metric in {
                    "reward_mean": "reward/mean",
                    "success_rate": "success_rate",
                }.items()
            }
            for name, episodes in (honest | cheap).items()
        }
        yield from tools.world_findings(metrics.flatten(played))
        yield from reward.oracle_findings(self.environment, honest)
        yield from reward.reward_findings(honest, cheap)
        solving = {name: own for name, own in honest.items() if name in self.environment.policies}
        if working and not solving and all(task.labels for task in self.tasks):
            solving = self._play({"diligent": reward.diligent_policy(calls)})
        yield from reward.guessing_findings(solving, cheap[reward.AT_ONCE])

    def of_baseline(self, groups: Sequence[Group]) -> Iterator[Finding]:
        """`groups` are a model's attempts at `tasks`."""
        recipe = self.recipe
        self.figures["baseline"] = scorecard(recipe, groups)
        self.figures["foothold"] = baseline.foothold(recipe, groups)
        self.figures["suggested"] = baseline.suggest_budgets(recipe, groups)
        if _was_refused(metrics.flatten(groups)):
            message = (
                "The model called a destructive tool, which a check does not run, so its figures "
                "here may be too low. `mtrl eval` runs every tool."
            )
            yield Finding("info", "tool_unchecked", message)
        else:
            yield from baseline.baseline_findings(recipe, groups, self._full_rewards)

    def _play(self, scripts: Mapping[str, Script]) -> dict[str, list[Episode]]:
        played = {}
        for name, script in scripts.items():
            with self._scripted(script) as collector:
                played[name] = metrics.flatten(
                    collector.play(self.tasks, 1, self.recipe.sampling, "check")
                )
        return played

    def _scripted(self, script: Script) -> Collector:
        once = self.recipe.updated(rollout_max_retries=0)
        return Collector(once, self.mixture, scripted_responder(lambda _: script), tool_agent)


def _load(recipe: Recipe) -> Mixture:
    mixture = Mixture.of_env(recipe)
    for name, part in mixture.parts.items():
        mixture.parts[name] = replace(part, runs_destructive_tools=False)
    return mixture


def _was_refused(episodes: Sequence[Episode]) -> bool:
    return any(result.kind == "not_run" for e in episodes for result in e.tool_results)
