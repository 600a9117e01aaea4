"""The learner that RL goes on with: a resumed one, or a new one after any warm start."""

import math

from mtrl_jax.algorithms.optimizer import adam
from mtrl_jax.model import hosts
from mtrl_jax.runs.checkpoints import Checkpoints
from mtrl_jax.runs.folder import RunFolder
from mtrl_jax.training import warm_start
from mtrl_jax.training.journal import Journal
from mtrl_jax.training.learner import Learner
from mtrl_jax.training.plan import Plan
from mtrl_jax.training.policy import Policy
from mtrl_jax.training.sources import at_step


def start_learner(plan: Plan, journal: Journal) -> tuple[Learner, int]:
    """With the last finished step: -1 before step 0 is validated."""
    recipe, resumes = plan.recipe, bool(hosts.gather(journal.checkpoints.steps())[0])
    policy = Policy.of(plan.model, recipe, plan.model.load_weights(recipe.seed))
    if not resumes:
        if recipe.warm_start_from:
            policy = at_step(policy, RunFolder(recipe.warm_start_from), 0)
        policy = _warmed_up(policy, plan, journal)
    reference = None
    if recipe.kl_coef or plan.objective.is_users_batch_loss:
        reference = at_step(policy, journal.folder, 0) if resumes else policy
    learner = Learner(policy, adam(recipe), reference=reference)
    return learner, journal.resume(learner) if resumes else journal.begin(learner)


def _warmed_up(policy: Policy, plan: Plan, journal: Journal) -> Policy:
    display, demonstrations = journal.display, plan.demonstrations
    if not (updates := warm_start.count_updates(plan.recipe, demonstrations)):
        return policy

    def report(update: int, loss: float) -> None:
        display.update(update, f"loss {loss:.3f}")
        if update % math.ceil(updates / 50) == 0:
            journal.tracker.log_metrics(update, {"warm_start/loss": loss})
        if update in (1, updates) or update % math.ceil(updates / 5) == 0:
            display.say(f"  update {update}/{updates}  loss {loss:.3f}")

    display.say(f"Warm start on {len(demonstrations)} demonstrations.")
    if saved := Checkpoints(journal.folder.warm_start).steps():
        display.say(f"Resuming after update {saved[-1]}.")
    with display.bar("Warm start", updates):
        return warm_start.imitate(policy, demonstrations, journal.folder.warm_start, report)
