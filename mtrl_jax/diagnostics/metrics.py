"""The numbers that describe a set of episodes. docs/reference.md defines each."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mtrl_jax.algorithms.sequences import count_tokens
from mtrl_jax.envs.values import spelling
from mtrl_jax.records import Episode, Group, Metrics, Score, Task
from mtrl_jax.runs.success import measure_success, rates_by_task, scored_attempts
from mtrl_jax.settings import LoggingSettings, ValidationSettings

if TYPE_CHECKING:
    from mtrl_jax.algorithms.batch import Batch

MAX_TOOL_NAMES = 64


def pass_at(k: int, successes: int, attempts: int) -> float:
    """The chance that k of the attempts hold a success."""
    return 1 - math.comb(attempts - successes, k) / math.comb(attempts, k)


def pass_power(k: int, successes: int, attempts: int) -> float:
    """The chance that k of the attempts all succeed."""
    return math.comb(successes, k) / math.comb(attempts, k)


def pass_rates(
    outcomes: Sequence[Sequence[bool]], ks: Iterable[int]
) -> dict[str, dict[int, float]]:
    """pass@k and pass^k, each averaged over the tasks with at least k judged attempts."""
    reached = sorted(k for k in ks if any(len(attempts) >= k for attempts in outcomes))
    return {
        rate.__name__: {
            k: mean(rate(k, sum(tried), len(tried)) for tried in outcomes if len(tried) >= k)
            for k in reached
        }
        for rate in (pass_at, pass_power)
    }


def mean(values: Iterable[float]) -> float:
    """0 when there are none."""
    listed = list(values)
    return float(np.mean(listed)) if listed else 0.0


def prefixed(prefix: str, metrics: Mapping[str, Any]) -> Metrics:
    return {f"{prefix}{name}": value for name, value in metrics.items()}


def succeeded(settings: ValidationSettings, episode: Episode) -> bool:
    """By the independent score, or without one by the reward."""
    if episode.score or not episode.reward:
        return bool(episode.score and episode.score.success)
    return episode.reward.total >= settings.success_threshold


def constant_success(tasks: Sequence[Task]) -> float | None:
    """What the best constant answer to each environment scores on these tasks."""
    if not tasks or not all(task.labels for task in tasks):
        return None
    best: Counter[str] = Counter()
    for (env, _), count in Counter((t.env, spelling(t.labels)) for t in tasks).items():
        best[env] = max(best[env], count)
    return best.total() / len(tasks)


def success_by_decoding(by_decoding: Mapping[str, Sequence[Group]]) -> Metrics:
    """The rates of the same tasks' groups, greedy and sampled, and the majority-class baseline."""
    tasks = [g[0].task for g in next(iter(by_decoding.values())) if scored_attempts(g)]
    rates = {"constant_success_rate": constant_success(tasks)}
    for way, groups in by_decoding.items():
        if success := measure_success(groups):
            rates[f"{way}_success_rate"] = success.rate
    return {name: rate for name, rate in rates.items() if rate is not None}


def flatten(groups: Sequence[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group]


def episode_metrics(episodes: Sequence[Episode]) -> Metrics:
    """What training and validation both report."""
    played = [episode for episode in episodes if episode.reward or episode.score]
    rewards = [episode.reward for episode in played if episode.reward]
    totals = [reward.total for reward in rewards]
    lengths = [turn.token_counts for e in played for turn in e.turns if turn.token_counts]
    results = [result for episode in played for result in episode.tool_results]
    retried = [blame for episode in episodes for blame in episode.retried]
    metrics = {
        **_summary("reward/", totals),
        "reward/zero_frac": mean(total == 0 for total in totals),
        **_summary("turns/", [len(episode.turns) for episode in played]),
        "tokens/prompt_mean": mean(prompt for prompt, _ in lengths),
        **_summary("tokens/response_", [reply for _, reply in lengths]),
        "completion_rate": mean(map(_completed, played)),
        "token_cap_frac": mean(any(turn.truncated for turn in e.turns) for e in played),
        "turn_cap_frac": mean(episode.ending == "turn_cap" for episode in played),
        "context_full_frac": mean(episode.ending == "context_full" for episode in played),
        "failed_frac": mean(episode.reward is None for episode in episodes),
        "retried_frac": len(retried) / max(len(retried) + len(episodes), 1),
        "crashed_frac": mean(episode.ending == "crashed" for episode in episodes),
        "scorer_failed_frac": mean(e.blame == "code" and bool(e.reward) for e in episodes),
        "tool_error_frac": mean(result.is_error for result in results if not result.is_final),
    }
    for name, calls in tool_calls(played).most_common(MAX_TOOL_NAMES):
        metrics[f"tool_calls/{name}"] = calls / len(played)
    components = defaultdict(list)
    for reward in rewards:
        for name, value in reward.components.items():
            components[f"reward_components/{name}"].append(value)
    metrics |= {name: mean(values) for name, values in components.items()}
    if success := measure_success([episodes]):
        scores = [episode.score for episode in played if episode.score]
        scores += [Score(False)] * sum(e.retried.count("policy") for e in played if e.score)
        metrics["success_rate"] = success.rate
        metrics["field_accuracy"] = mean(mean(s.fields.values() or [s.success]) for s in scores)
    return metrics | _per_env(played)


def tool_calls(episodes: Sequence[Episode]) -> Counter[str]:
    """Calls by tool. The names that the model invents count as one."""
    results = [result for episode in episodes for result in episode.tool_results]
    return Counter(r.kind if r.kind == "unknown_tool" else r.name for r in results)


def validation_metrics(settings: ValidationSettings, groups: Sequence[Group]) -> Metrics:
    episodes = flatten(groups)
    rewarded = sum(episode.reward is not None for episode in episodes)
    passed = [
        [bool(e.reward and e.reward.total >= settings.success_threshold) for e in group if e.counts]
        for group in groups
    ]
    metrics = episode_metrics(episodes) | {
        "reward/num_prompts": len(groups),
        "reward/succeeded_rollouts": rewarded,
        "reward/failed_rollouts": len(episodes) - rewarded,
    }
    if by_task := rates_by_task(groups):
        metrics["scored_tasks"] = len(by_task)
        metrics["missing_tasks"] = list(by_task.values()).count(None)
    for name, by_k in pass_rates(passed, settings.pass_k_values).items():
        metrics |= {f"reward/{name}_{k}": rate for k, rate in by_k.items()}
    return metrics


def training_metrics(
    settings: ValidationSettings, groups: Sequence[Group], batch: "Batch", version: int
) -> Metrics:
    """All that is known of a step before its update. `version` is the learner's."""
    episodes, tokens = flatten(groups), batch.tokens
    samples = [sample for own in batch.samples for sample in own]
    rewards = [[episode.reward.total for episode in group if episode.reward] for group in groups]
    has_signal = np.isin(range(len(groups)), tokens.group[tokens.advantages != 0])
    valid = [group for group, signal in zip(rewards, has_signal, strict=True) if signal]
    flat = [
        group for group, signal in zip(rewards, has_signal, strict=True) if group and not signal
    ]
    sampled = len(tokens.episode)
    advantages = np.bincount(tokens.episode, tokens.advantages) / np.bincount(tokens.episode)
    total_tokens = count_tokens(batch.sequences)
    means = [mean(group) for group in rewards if group]
    return prefixed("rollout/", episode_metrics(episodes)) | {
        "rollout/reward/valid_mean": mean(reward for group in valid for reward in group),
        **_summary("rollout/advantage/", advantages.tolist()),
        "rollout/advantage/n_positive": int((advantages > 0).sum()),
        "rollout/advantage/n_negative": int((advantages < 0).sum()),
        "analysis/zero_adv_groups": len(flat),
        "analysis/zero_adv_zero_reward": sum(not any(group) for group in flat),
        "analysis/zero_adv_nonzero_reward": sum(any(group) for group in flat),
        "analysis/zero_adv_solved_frac": mean(
            not signal and all(succeeded(settings, episode) for episode in group)
            for group, signal in zip(groups, has_signal, strict=True)
        ),
        "analysis/single_episode_groups": sum(len(group) == 1 for group in rewards),
        "analysis/batch_valid_ratio": len(valid) / len(groups),
        "analysis/lagging_frac": len(set(tokens.group[tokens.explored != 0])) / len(groups),
        "analysis/batch_completion_ratio": len(advantages) / len(episodes),
        "analysis/mean_group_reward_spread": mean(max(g) - min(g) for g in rewards if g),
        "analysis/misranked_frac": _misranked(groups),
        "analysis/reward_variance_across_groups": float(np.var(means or [0])),
        "training/num_groups": len(groups),
        "training/num_trajectories": len(advantages),
        "training/total_tokens": total_tokens,
        "training/datums_per_trajectory": len(batch.sequences) / max(len(advantages), 1),
        "training/trainable_token_ratio": sampled / max(total_tokens, 1),
        "training/entropy": sum(sample.entropy for sample in samples) / max(sampled, 1),
        "training/staleness_max": max((version - sample.version for sample in samples), default=0),
    }


def usage_metrics(settings: LoggingSettings, tokens: Mapping[str, int]) -> Metrics:
    kinds = ("prefill", "cached", "sample", "train")
    metrics: Metrics = {f"usage/{kind}_tokens": tokens.get(kind, 0) for kind in kinds}
    prices = {kind: getattr(settings, f"{kind}_price_per_million") for kind in kinds}
    if any(price is not None for price in prices.values()):
        metrics["usage/cost"] = sum(tokens.get(k, 0) * (prices[k] or 0) for k in kinds) / 1e6
    return metrics


def _misranked(groups: Sequence[Group]) -> float:
    """Of the pairs of a success and a failure at one task, those where the failure earns more.

    Where no task has both, the pairs are those within an environment.
    """
    by_env = defaultdict(list)
    for episode in flatten(groups):
        by_env[episode.task.env].append(episode)
    for pools in (groups, list(by_env.values())):
        wrong_way = pairs = 0
        for pool in pools:
            paid = [(e.reward.total, e.score.success) for e in pool if e.reward and e.score]
            right, wrong = ([pay for pay, is_right in paid if is_right == s] for s in (True, False))
            wrong_way += int(np.less.outer(right, wrong).sum())
            pairs += len(right) * len(wrong)
        if pairs:
            return wrong_way / pairs
    return 0.0


def _summary(prefix: str, values: Sequence[float]) -> Metrics:
    statistics = {"mean": np.mean, "std": np.std, "min": np.min, "max": np.max}
    return {prefix + name: float(of(values or [0])) for name, of in statistics.items()}  # type: ignore[operator]


def _completed(episode: Episode) -> bool:
    within_budget = episode.ending == "finished" and not episode.turns[-1].truncated
    return episode.score.completed if episode.score else within_budget


def _per_env(episodes: Sequence[Episode]) -> Metrics:
    names = sorted({episode.task.env for episode in episodes})
    metrics: Metrics = {}
    for name in names if len(names) > 1 else ():
        own = episode_metrics([episode for episode in episodes if episode.task.env == name])
        kept = ("reward/mean", "success_rate", "completion_rate", "turns/mean")
        metrics |= {f"env/{name}/{key}": own[key] for key in kept if key in own}
    return metrics
