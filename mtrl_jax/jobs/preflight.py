"""Everything that can be wrong with a training job's input, found before anything is compiled."""

import shutil

from mtrl_jax.diagnostics.audit.data import leaks
from mtrl_jax.diagnostics.audit.reward import scorer_findings
from mtrl_jax.envs.identity import Identity
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.errors import UserError
from mtrl_jax.io.display import Display
from mtrl_jax.io.http_client import check_url
from mtrl_jax.jobs.algorithm_checks import checked_objective, refuse_idle_keys
from mtrl_jax.model.loading import Model
from mtrl_jax.recipe import SCRATCH, Recipe
from mtrl_jax.runs.checkpoints import Checkpoints
from mtrl_jax.runs.folder import RunFolder
from mtrl_jax.runs.steps import choose_steps
from mtrl_jax.serving.agents import find_agent
from mtrl_jax.settings import SHAPE
from mtrl_jax.training import held_out, scratch, task_record, warm_start
from mtrl_jax.training.batches import require_same_tokens
from mtrl_jax.training.conversation_files import Conversation
from mtrl_jax.training.demonstrations import gather_demonstrations, opening
from mtrl_jax.training.plan import Plan
from mtrl_jax.training.sources import PolicySource, open_model, settle_answer_format


def plan_training(recipe: Recipe, run: RunFolder, display: Display) -> Plan:
    is_warm = bool(Checkpoints(run.path).steps())
    objective = checked_objective(recipe)
    for url in recipe.sampler_url:
        check_url(url, "sampler_url")
    if recipe.sampler_url and not recipe.lora_rank:
        raise UserError("sampler_url takes new weights only as an adapter. Set a lora_rank.")
    mixture = Mixture.of_prompts(recipe)
    teaching = mixture if not recipe.dataset else Mixture.of_env(recipe) if recipe.env else None
    for checked in dict.fromkeys(filter(None, (mixture, teaching))):
        _check_data(recipe, checked, display, is_new=not is_warm)
    if not is_warm:
        refuse_idle_keys(recipe, objective, mixture)
    findings = [f for part in mixture.parts.values() for f in scorer_findings(part)]
    for finding in findings:
        display.finding(finding)
    record = _earlier_record(recipe, run, mixture, is_warm, display)
    if recipe.teacher:
        mixture.excuse_missing_rewards()
        record["taught"] = record.get("taught", []) + _seen_by_teacher(recipe, mixture, display)
    agent = find_agent(recipe, mixture)
    if not any(part.score for part in mixture.parts.values()):
        display.say("No val/success_rate: the tasks have no labels, and the recipe no scorer.")
    if not mixture.tasks("val"):
        display.say(
            "No validation: no task is held out. Raise val_fraction, or set split_method=rank."
        )

    is_scratch = recipe.model_name_or_path == SCRATCH
    model = None if is_scratch else open_model(recipe, run)
    recipe = settle_answer_format(recipe, model)
    (teaching or mixture).ask_by(recipe.answer_format)  # a dataset's prompts have no labels
    needs_warm_start = not recipe.warm_start_from and not is_warm
    conversations = gather_demonstrations(recipe, teaching) if needs_warm_start else []
    if conversations and (recipe.warm_start_file or teaching is not mixture):
        taught = task_record.prompts_of(conversations)
        record["taught"] = record.get("taught", []) + taught
        _say_dropped(held_out.keep_apart(mixture, {"taught": taught}), display)
    record = task_record.merged(record, task_record.record_of(mixture))
    mixture.require_training_tasks()
    # An agent of the user's writes its own prompts.
    by_length = sorted(mixture.tasks("all"), key=lambda task: len(task.prompt))
    longest = list({task.env: task for task in by_length}.values())
    openings = [] if recipe.agent else opening(recipe, mixture, longest)
    if recipe.warm_start_from and not is_warm:
        _check_warm_start_from(recipe, run)
    if is_scratch and not run.base.exists():
        scratch.create_model(run.base, conversations or openings, recipe.seed)
    model = model or open_model(recipe, run)
    for conversation, task in zip(openings, longest, strict=False):
        _check_fit(model, conversation, task.id)
    recipe = recipe.updated(model_revision=model.revision)
    demonstrations = warm_start.tokenize(model, conversations)
    teacher = _open_teacher(recipe, model, run) if recipe.teacher else None
    return Plan(recipe, mixture, agent, objective, model, teacher, demonstrations, record, findings)


def _open_teacher(recipe: Recipe, student: Model, run: RunFolder) -> PolicySource:
    """A resume takes the step or the commit that the run began with."""
    noted = run.notes().get("teacher", {})
    keys = {key: getattr(recipe, key) for key in ("parallelism", "micro_batch_tokens", "kernels")}
    keys |= {"compute_dtype": recipe.compute_dtype, "max_sequence_length": student.window}
    keys |= {"kv_cache_tokens": None} | ({"model_revision": noted["revision"]} if noted else {})
    try:
        teacher = PolicySource.at(str(recipe.teacher), noted.get("step"), keys, trains=False)
    except UserError as error:
        raise UserError(f"teacher: {error}") from error
    require_same_tokens(student, teacher.model)
    step = teacher.step if teacher.run else None
    run.note(teacher={"step": step, "revision": teacher.model.revision})
    return teacher


def _seen_by_teacher(recipe: Recipe, mixture: Mixture, display: Display) -> list[Identity]:
    """What a teacher trained on is not held out from its student."""
    if not (teacher := RunFolder(str(recipe.teacher))).exists:
        return []
    seen = task_record.trained_on(held_out.stored_record(teacher, recipe, mixture))
    _say_dropped(held_out.keep_apart(mixture, {"taught": seen}), display)
    return seen


def _earlier_record(
    recipe: Recipe, run: RunFolder, mixture: Mixture, resumes: bool, display: Display
) -> task_record.Record:
    """What the weights have seen so far, which is also taken out of the held-out tasks."""
    if not resumes and not recipe.warm_start_from:
        return {}
    if resumes:
        record = held_out.stored_record(run, recipe, mixture, resumes=True)
        _say_dropped(held_out.keep_apart(mixture, record, same_split=True), display)
        return record
    earlier = RunFolder(str(recipe.warm_start_from))
    if (theirs := earlier.recipe()).warm_start_demonstrations or theirs.warm_start_from:
        seen = task_record.trained_on(held_out.stored_record(earlier, recipe, mixture))
    else:  # its step 0 saw none of its tasks
        seen = held_out.read_record(earlier, mixture).get("taught", [])
    _say_dropped(held_out.keep_apart(mixture, {"taught": seen}), display)
    return {"taught": seen}


def _say_dropped(count: int, display: Display) -> None:
    if count:
        display.say(f"{count} val and test tasks are left out, since the weights have seen them.")


def _check_data(recipe: Recipe, mixture: Mixture, display: Display, is_new: bool) -> None:
    mixture.require_training_permission()
    for finding in [*mixture.findings, *(leaks(mixture) if is_new else ())]:
        if finding.level == "error" and is_new and finding.code not in recipe.accepted_findings:
            way_out = f"If that is meant, set accepted_findings={finding.code}."
            raise UserError(f"{finding.message} {way_out}")
        display.finding(finding)
    mixture.require_training_tasks()


def _check_warm_start_from(recipe: Recipe, run: RunFolder) -> None:
    source = RunFolder(str(recipe.warm_start_from))
    theirs = source.recipe()
    choose_steps(source, 0)
    for key in Recipe.keys_with(SHAPE):
        if key == "model_name_or_path" and "base_model" in source.notes():
            continue  # a folder may move, since its files are compared
        if getattr(theirs, key) != getattr(recipe, key):
            raise UserError(f"warm_start_from: {source.path} has {key}={getattr(theirs, key)}.")
    if source.base.exists() and run.is_writer:
        shutil.copytree(source.base, run.base, dirs_exist_ok=True)


def _check_fit(model: Model, conversation: Conversation, task_id: str) -> None:
    if (length := len(model.chat.encode_prompt(*conversation))) >= model.window:
        raise UserError(
            f"The prompt of task {task_id} has {length} tokens, and max_sequence_length is "
            f"{model.window}. Raise it, or use a model with a longer window."
        )
