"""Answering through a tool, tools that end an episode, and rewards that require steps."""

import pytest
from helpers import QWEN3_LIKE, Puppet, call_text, completion, http_server, play, write_sop

from mtrl_jax import (
    Environment,
    Reward,
    Task,
    ToolCall,
    check,
    ends_episode,
    evaluate,
    format_answer,
    load_environment,
    read_episodes,
    required_steps,
    weighted_reward,
)
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.envs.submit import REMINDER, REQUEST, field_schemas
from mtrl_jax.recipe import Recipe
from mtrl_jax.runs.episodes import write_episodes
from mtrl_jax.training.batches import trajectory_of
from mtrl_jax.training.demonstrations import gather_demonstrations
from mtrl_jax.training.sources import settle_answer_format

TASK = Task("Order 7", {"action": "ship"})
LOOK, SHIP = call_text("look", order=7), call_text("submit", action="ship")


def look(order: int) -> str:
    return {7: "paid", 8: "new"}[order]


def weigh() -> int:
    return 3


def episode_of(*replies, tools=(look, weigh), **keys):
    env = Environment([TASK], tools)
    (episode,) = play(env, Puppet.saying(*replies), answer_format="tool", **keys)
    assert not episode.error
    return episode


def test_submit_ends_the_episode_and_is_scored_and_stored(tmp_path):
    episode = episode_of(LOOK, SHIP + LOOK, "more")
    assert episode.messages[0]["content"] == REQUEST
    assert [result.name for result in episode.tool_results] == ["look", "submit"]
    assert (len(episode.turns), episode.ending) == (2, "finished")
    assert (episode.score.success, episode.reward.total) == (True, 1)
    write_episodes(tmp_path / "e.jsonl", [[episode]])
    assert read_episodes("e.jsonl")[0][0].final_text == format_answer({"action": "ship"})


def test_a_submit_on_the_last_turn_is_not_a_turn_cap():
    assert episode_of(LOOK, SHIP, max_turns=2).ending == "finished"


@pytest.mark.parametrize(
    ("replies", "reminders", "reward"),
    [
        (["Ship it.", SHIP], 1, 1),
        (["Ship it.", LOOK, "Ship it.", SHIP], 1, -0.1),
        ([format_answer({"action": "ship"})], 0, 1),
        ([call_text("submit", action="burn")], 0, 0),
    ],
    ids=["reminded", "only once", "tags still count", "a value outside the enum"],
)
def test_prose_gets_one_reminder(replies, reminders, reward):
    episode = episode_of(*replies)
    assert sum(message["content"] == REMINDER for message in episode.messages) == reminders
    assert episode.reminded_turns == (0,) * reminders
    assert episode.reward.total == reward


def test_the_schema_offers_choices_only_for_a_small_set_of_values():
    labels = [
        {"team": ["legal", "fraud"][n % 2], "name": f"n{n}", "cost": n / 2 or 0, "late": n > 5}
        for n in range(12)
    ]
    assert field_schemas(Task("", own) for own in labels) == {
        "team": {"type": "string", "enum": ["fraud", "legal"]},
        "name": {"type": "string"},
        "cost": {"type": "number"},
        "late": {"type": "boolean", "enum": [False, True]},
    }


def test_no_held_out_label_reaches_the_prompt():
    tasks = {
        "train": [Task(f"t{n}", {"action": "ship"}) for n in range(4)],
        "val": [Task("v", {"action": "secret"})],
        "test": [Task("x", {"action": "secret", "count": 31337})],
    }
    prompts = []
    play(Environment(tasks), Puppet(lambda p: prompts.append(p) or SHIP), answer_format="tool")
    assert len(prompts) == 6 and all('"enum": ["ship"]' in prompt for prompt in prompts)
    assert not any("secret" in prompt or "31337" in prompt for prompt in prompts)


def test_a_users_own_tool_named_submit_stays_theirs():
    def submit(form: str) -> str:
        return "filed"

    answer = format_answer({"action": "ship"})
    episode = episode_of(call_text("submit", form="A"), answer, tools=[submit])
    assert "<final_output>" in episode.messages[0]["content"]
    assert (episode.tool_results[0].output, episode.score.success) == ("filed", True)


def test_any_tool_can_end_the_episode_unless_it_fails():
    @ends_episode
    def close(ticket: int) -> str:
        return {1: "closed"}[ticket]

    env = Environment(["Close 1"], [close], reward=lambda e: float(e.final_text == "closed"))
    (episode,) = play(env, Puppet.saying(*(call_text("close", ticket=n) for n in (2, 1, 1))))
    assert [result.is_final for result in episode.tool_results] == [False, True]
    assert (len(episode.turns), episode.reward.total) == (2, 1)


def test_an_agent_that_goes_on_after_the_answer_is_stopped():
    async def agent(rollout):
        while True:
            reply = await rollout.chat(rollout.messages)
            await rollout.run_tool(reply["tool_calls"][0])

    episode = episode_of(SHIP, agent=agent)
    assert (len(episode.turns), episode.ending, episode.reward.total) == (1, "finished", 1)


@pytest.mark.parametrize(
    ("options", "agent", "expected"),
    [({"template": QWEN3_LIKE}, None, "tool"), ({"template": QWEN3_LIKE}, "a.py:agent", "tags")]
    + [({}, None, "tags")],
)
def test_auto_is_the_tool_for_a_template_that_knows_tools(options, agent, expected):
    model = Puppet.saying("", **options)
    assert settle_answer_format(Recipe(agent=agent), model).answer_format == expected


def test_demonstrations_submit():
    recipe = Recipe(
        env="refund", answer_format="tool", warm_start_demonstrations=4, warm_start_policy="oracle"
    )
    demonstrations = gather_demonstrations(recipe, Mixture.of_env(recipe))
    assert len(demonstrations) == 4
    for messages, tools in demonstrations:
        assert tools[-1]["function"]["name"] == "submit"
        assert messages[-1]["tool_calls"][0]["function"]["name"] == "submit"


def test_check_plays_by_the_tool():
    result = check("moderation", answer_format="tool")
    assert (result["findings"], result["policies"]["oracle"]["success_rate"]) == ([], 1)


def test_an_sop_folder_is_evaluated_by_the_tool(tmp_path):
    folder = write_sop(tmp_path / "sop")
    env = load_environment(folder, answer_format="tool")
    schema = env.submit_tool(env.all_tasks[0]).schema

    def clerk(body, _):
        assert body["tools"][-1] == schema
        last = body["messages"][-1]["content"]
        if len(body["messages"]) == 2:
            return completion(calls=[("look_up", {"order_id": last[-3:]})])
        return completion(calls=[("submit", {"action": "pack" if "new" in last else "ship"})])

    with http_server(clerk) as url:
        result = evaluate(
            folder, endpoint=f"{url}/v1", answer_format="tool", mlflow_experiment=None
        )
    assert result["success_rate"] == 1


@pytest.mark.parametrize(
    ("replies", "reward"),
    [
        ([LOOK, call_text("weigh"), SHIP], 1),
        ([LOOK, call_text("weigh"), call_text("submit", action="burn")], 0.5),
        ([LOOK, LOOK, SHIP], 0.25),
        ([SHIP], 0),
        (["No."], -0.05),
        ([call_text("look", order=8), call_text("weigh"), SHIP], 0.25),
        ([call_text("look", order="x"), SHIP], 0),
        ([LOOK + call_text("weigh") + SHIP], 0),
    ],
    ids=["all", "wrong", "one twice", "none", "no answer", "another order", "failed", "unread"],
)
def test_an_answer_is_paid_only_after_the_required_steps(replies, reward):
    steps = required_steps(lambda task: [ToolCall("look", {"order": task.prompt[-1]}), "weigh"])
    episode = episode_of(*replies, reward=steps)
    assert episode.reward.total == reward
    assert episode.score.success == (SHIP in replies[-1])


def test_a_step_is_paid_on_the_first_turn_that_does_it():
    replies = call_text("look", order="x"), LOOK, LOOK, call_text("weigh"), SHIP
    episode = episode_of(*replies, reward=required_steps(["weigh", "look"]))
    assert list(episode.reward.value) == [0, 0.25, 0, 0.25, 0.5]


def test_the_pay_for_any_number_of_steps_adds_up_to_a_pass():
    assert all(Reward([1 / n / 2] * n + [0.5]).total == 1 for n in range(1, 100))


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("get_ordr", "Did you mean 'get_order'"),
        (ToolCall("get_order", {"orderid": "A1"}), "Did you mean 'order_id'"),
        ("submit", "ends the episode"),
        (print, "a tool's name"),
    ],
)
def test_a_step_that_cannot_be_done_is_an_error(step, cause):
    keys = {"reward": required_steps([step]), "answer_format": "tool", "max_eval_tasks": 2}
    finding, *_ = check("refund", **keys)["findings"]
    assert finding["level"] == "error" and cause in finding["message"]
    assert "a bad answer" not in finding["message"]


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_check_accepts_required_steps(is_wrapped):
    reward = required_steps("get_order")
    reward = weighted_reward(answer=(1.0, reward)) if is_wrapped else reward
    assert check("refund", reward=reward, answer_format="tool")["findings"] == []


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (call_text("submit", n=1), ', "arguments": {"n": 1}}\n</tool_call>'),
        ("So: " + format_answer({"n": 1}), '{"n": 1}</final_output>'),
        ("No idea.", ""),
    ],
)
def test_exploration_starts_where_the_answer_does(reply, answer):
    puppet = Puppet.saying(reply)
    (episode,) = play(Environment([Task("go", {"n": 1})]), puppet, answer_format="tool")
    start = trajectory_of(episode, puppet.chat).answer_start
    assert puppet.chat.decode(episode.samples[-1].ids[start:]) == answer
