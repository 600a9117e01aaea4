"""The check job: audit an environment's data, tools and reward before any training."""

from pathlib import Path
from typing import Any

from mtrl_jax.diagnostics.audit.auditor import Audit
from mtrl_jax.io.display import Display
from mtrl_jax.jobs.examinee import Examinee
from mtrl_jax.recipe import Recipe

LEVELS = ("error", "warning", "info")
# A model that has not learned the task can ramble to any cap.
DEFAULTS = {"group_size": 4, "sampling_max_tokens": 512}


def check(
    env: Any,
    *,
    model: str | None = None,
    run: str | Path | None = None,
    endpoint: str | None = None,
    api_key_variable: str | None = None,
    progress: bool = True,
    **overrides: Any,
) -> dict[str, Any]:
    """Figures and `findings` for an environment; with a policy, for its first rollouts too."""
    keys = ({} if run else DEFAULTS) | overrides
    wanted = model or run or endpoint
    examinee = (
        Examinee.open(env, model, run, endpoint, api_key_variable, None, keys) if wanted else None
    )
    audit = Audit(examinee.recipe if examinee else Recipe().updated(**keys, env=env))
    findings = [
        *audit.environment.findings,
        *audit.of_data(),
        *audit.of_tools(),
        *audit.of_openings(),
        *audit.of_reward(),
    ]
    if examinee:
        recipe = audit.recipe
        decodings = {"sampled": (max(recipe.group_size, 2), recipe.sampling)}
        played, _ = examinee.play(recipe, audit.mixture, audit.tasks, decodings, Display(progress))
        findings += audit.of_baseline(played["sampled"])
    findings.sort(key=lambda finding: LEVELS.index(finding.level))
    return audit.figures | {"findings": [vars(finding) for finding in findings]}
