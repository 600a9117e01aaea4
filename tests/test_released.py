"""What a release gave users keeps working. Add to `released/`, and never change what is there."""

import inspect
import json
import shutil
from pathlib import Path

import pytest
import yaml

import mtrl_jax
from mtrl_jax.cli import mtrl
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.jobs.resuming import resumed_recipe
from mtrl_jax.recipe import BUILT_IN, is_built_in, load_recipe, with_current_defaults
from mtrl_jax.records import Task
from mtrl_jax.runs.folder import RunFolder
from mtrl_jax.runs.sweep_folder import SweepFolder
from mtrl_jax.training import held_out

RELEASED = Path(__file__).parent / "released"
INTERFACE = json.loads((RELEASED / "interface.json").read_text())


def parameters(function):
    """Those that can be given by position, in order; by keyword only; and that must be given."""
    found = inspect.signature(function).parameters.values()
    named = [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return {
        "positional": [p.name for p in named if p.kind != p.KEYWORD_ONLY],
        "keyword": [p.name for p in named if p.kind == p.KEYWORD_ONLY],
        "required": [p.name for p in named if p.default is p.empty],
    }


def checkpoint_shapes(folder):
    """None for a state that holds no array: a restore needs those to match too."""
    leaves = json.loads((folder / "_METADATA").read_text())["tree_metadata"].values()
    paths = ("/".join(part["key"] for part in leaf["key_metadata"]) for leaf in leaves)
    shapes = (leaf["value_metadata"].get("write_shape") for leaf in leaves)
    return dict(zip(paths, shapes, strict=True))


@pytest.mark.parametrize("name", INTERFACE["functions"])
def test_released_calls_still_bind(name):
    then, now = INTERFACE["functions"][name], parameters(getattr(mtrl_jax, name))
    assert now["positional"][: len(then["positional"])] == then["positional"]
    assert set(then["keyword"]) <= {*now["positional"], *now["keyword"]}
    assert set(now["required"]) <= set(then["required"])


def test_released_exceptions_remain():
    assert all(issubclass(getattr(mtrl_jax, n), BaseException) for n in INTERFACE["exceptions"])


@pytest.mark.parametrize("name", INTERFACE["commands"])
def test_released_flags_remain(name):
    flags = {flag for parameter in mtrl.commands[name].params for flag in parameter.opts}
    assert set(INTERFACE["commands"][name]) <= flags


def test_a_released_recipe_keeps_every_key():
    path = RELEASED / "run/recipe.yaml"
    stored = yaml.safe_load(path.read_text())
    del stored["format_version"]
    assert stored.items() <= load_recipe(path).plain().items()


def test_a_recipe_of_format_2_keeps_every_key_and_is_no_edit():
    path = RELEASED / "recipe_2.yaml"
    stored = yaml.safe_load(path.read_text())
    recipe = load_recipe(path).plain()
    assert recipe == with_current_defaults(stored) | {"split_method": "rank"}
    assert stored.pop("format_version") == 2 and stored.items() <= recipe.items()


def test_a_released_recipe_keeps_its_behaviour():
    recipe = load_recipe(RELEASED / "run/recipe.yaml")
    assert (recipe.answer_format, recipe.task_order) == ("tags", "shuffled")
    assert recipe.max_update_kl == recipe.max_steps_without_signal == 0


@pytest.mark.parametrize("source", ["demo", "mine.yaml"])
def test_an_upgrade_is_no_edit_to_a_released_runs_recipe(source):
    """The built-in `demo` is another recipe now, and a user's file meets other defaults."""
    run = RunFolder(RELEASED / "run")
    tiny = BUILT_IN["tiny"].read_text()
    Path("mine.yaml").write_text(tiny)
    assert resumed_recipe(run, load_recipe(source), is_built_in(source), {}) == run.recipe()
    Path("mine.yaml").write_text(tiny.replace("max_steps: 25", "max_steps: 77"))
    assert resumed_recipe(run, load_recipe("mine.yaml"), False, {}).max_steps == 77


def test_released_episodes_open():
    ((first, second),) = mtrl_jax.read_episodes(RELEASED / "run/episodes/train-000001.jsonl")
    assert first.task == second.task and first.tool_results[0].name == "get_order"
    assert mtrl_jax.parse_answer(first.final_text).keys() == {"decision"}
    for turn in first.turns:
        assert [len(turn.sample.prompt_ids), len(turn.sample.ids)] == list(turn.token_counts)


def test_a_released_recording_replays():
    def price(item: str) -> int:
        """What an item costs."""

    (tool,) = mtrl_jax.replay_tools([price], RELEASED / "recording.jsonl")
    assert tool.run({"item": "tea"}) == 3
    with pytest.raises(ValueError, match="gold"):
        tool.run({"item": "gold"})


def test_a_released_run_resumes(tiny_run):
    """Weights are not stored, so `tiny_run` lends some with the released names and shapes."""
    released = json.loads((RELEASED / "checkpoint_shapes.json").read_text())
    released |= dict.fromkeys(json.loads((RELEASED / "checkpoint_empty_nodes.json").read_text()))
    assert checkpoint_shapes(tiny_run / "checkpoints/0") == released
    run = Path(shutil.copytree(RELEASED / "run", "run"))
    shutil.copytree(tiny_run / "base", run / "base")
    for step in "01":
        shutil.copytree(tiny_run / "checkpoints/0", run / "checkpoints" / step)
    stored = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    result = mtrl_jax.train("tiny", run, resume=True, max_steps=2, progress=False)
    assert result.metrics[:2] == stored and result.metrics[2]["step"] == 2
    assert mtrl_jax.report(run)["runs"][0]["steps"] == 2
    assert "training/update_scale" not in result.metrics[2]
    drawn = mtrl_jax.read_episodes(run / "episodes/train-000002.jsonl")[0][0]
    assert "<final_output>" in drawn.messages[0]["content"]


@pytest.mark.parametrize(("wording", "count"), [("Case {}", 40), ("CASE {}.", 44)])
def test_a_run_of_format_2_keeps_its_splits(wording, count):
    Path("run").mkdir()
    shutil.copy(RELEASED / "tasks_2.json", "run/tasks.json")
    env = mtrl_jax.Environment([Task(wording.format(n), {"n": n % 3}) for n in range(count)])
    mixture = Mixture.of_env(load_recipe({"format_version": 2}, env=env))
    held_out.keep_apart(mixture, held_out.read_record(RunFolder("run"), mixture), same_split=True)
    validated = [task.prompt for task in mixture.tasks("val")]
    assert validated[:6] == list(map(wording.format, [14, 28, 2, 27, 18, 10]))
    assert len(mixture.tasks("all")) == count


def test_an_episode_of_format_2_gets_the_facts_that_it_held_as_text():
    ((episode,),) = mtrl_jax.read_episodes(RELEASED / "episodes_2.jsonl")
    assert [result.kind for result in episode.tool_results] == ["unknown_tool", "tool"]
    assert episode.reminded_turns == (1,) and episode.score.success and len(episode.samples) == 3


def test_a_sweep_of_format_1_goes_on_with_its_splits_and_unknown_data_is_not_mixed():
    published = RELEASED.parents[1] / "experiments/results/estimators/finished"
    path = min(Path(shutil.copytree(published, "out/finished")).iterdir())
    record, folder = json.loads(path.read_text()), SweepFolder("out")
    recipe = folder.continuing(load_recipe(record["recipe"]))
    assert record["format_version"] == 1 and recipe.split_method == "rank"
    assert folder.finished(path.stem, recipe) == record
    with pytest.raises(mtrl_jax.UserError, match="cannot be compared"):
        folder.require_unedited(path.stem, record, recipe)
