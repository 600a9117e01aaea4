import json

import pytest
from helpers import Puppet, call_text, completion, http_server, play

from mtrl_jax import Environment, Sandbox, Task, check, format_answer, simulated_user
from mtrl_jax.algorithms.sequences import training_sequences


def user_saying(*replies, heard=None):
    def handle(body, headers):
        if heard is not None:
            heard.append(body)
        return completion(replies[min(len(body["messages"]) // 2, len(replies)) - 1])

    return http_server(handle)


def environment(world, **keys):
    return Environment([Task("Hi {there}.", data={"seat": "7F"})], world=world, reward=len_, **keys)


def len_(episode):
    return len(episode.turns)


def test_the_user_answers_is_never_trained_on_and_ends_the_episode():
    def look_up() -> str:
        """Look."""
        return "a private result"

    heard, puppet = [], Puppet.saying("Which seat?", call_text("look_up"), "Done.")
    with user_saying("<think>I am rude.</think> 7F", "[END].", heard=heard) as url:
        world = simulated_user(url, lambda task: f"You sit in {task.data['seat']}.", model="m")
        (episode,) = play(environment(world, tools=[look_up]), puppet)
    said = [(m["role"], m["content"]) for m in episode.messages if m["role"] != "assistant"]
    assert said == [("user", "Hi {there}."), ("user", "7F"), ("tool", "a private result")]
    assert (episode.ending, episode.reward.total) == ("finished", 3)

    system, *conversation = heard[-1]["messages"]
    assert "You sit in 7F." in system["content"] and "Hi {there}." in system["content"]
    assert [(m["role"], m["content"]) for m in conversation] == [
        *[("user", "Which seat?"), ("assistant", "7F"), ("user", "Done.")]
    ]
    (sequence,) = training_sequences([episode.samples])
    trained = puppet.chat.decode(sequence.targets.label.tolist())
    assert "7F" in puppet.chat.decode(sequence.tokens.tolist())
    assert "Which seat?" in trained and "7F" not in trained


def test_the_user_knows_the_conversation_that_a_task_opens_with():
    roles = ["system", "user", "assistant", "user"]
    texts = ["Private rules.", "Hi.", "Your name?", "Ada."]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    task, heard = Task(json.dumps(messages), messages=messages), []
    with user_saying("[END]", heard=heard) as url:
        env = Environment([task], world=simulated_user(url, "Fly.", "m"), reward=len_)
        play(env, Puppet.saying("Which seat?"))
    system, *conversation = heard[0]["messages"]
    assert "Hi." in system["content"] and "Private" not in system["content"]
    assert [(m["role"], m["content"]) for m in conversation] == [
        *[("user", "Your name?"), ("assistant", "Ada."), ("user", "Which seat?")]
    ]


def test_an_answer_ends_the_conversation():
    with user_saying("Anything else?") as url:
        env = Environment([Task("Hi.", {"seat": "7F"})], world=simulated_user(url, "Fly."))
        (episode,) = play(env, Puppet.saying("Hello.", format_answer({"seat": "7F"}), "No."))
    assert len(episode.turns) == 2 and episode.score.success


def test_the_policy_hears_and_answers_the_users_last_words():
    with user_saying("7F, please. [END]") as url:
        (episode,) = play(environment(simulated_user(url, "Fly.")), Puppet.saying("Seat?", "Bye."))
    assert [m["content"] for m in episode.messages[1:]] == ["Seat?", "7F, please.", "Bye."]


def test_check_fails_when_the_user_cannot_be_reached():
    with http_server(lambda *_: (401, {})) as url:
        env = Environment([Task("Hi.", {"seat": "7F"})], world=simulated_user(url, "Fly.", "m"))
        worst = check(env)["findings"][0]
    assert worst["level"] == "error" and "401" in worst["message"]


@pytest.mark.parametrize(
    ("reply", "blame"), [((503, {}), "outage"), (completion(""), "outage"), ((400, {}), "code")]
)
def test_a_failing_user_is_not_held_against_the_policy(reply, blame):
    with http_server(lambda *_: reply) as url:
        (episode,) = play(environment(simulated_user(url, "Fly.", "m")), Puppet.saying("Hello."))
    assert (episode.ending, episode.blame, episode.reward) == ("failed", blame, None)


def test_it_joins_a_sandbox_and_passes_check():
    with user_saying("7F", "[END]") as url:

        class Desk(simulated_user(url, "Fly."), Sandbox):
            def set_up(self):
                self.seat = None

            def tools(self):
                return [self.book]

            def book(self, seat: str) -> str:
                """Book a seat."""
                self.seat = seat
                return "booked"

        def is_booked(episode):
            return episode.world.seat == "7F"

        env = Environment(["Hi."], world=Desk, reward=is_booked, score=is_booked)
        (episode,) = play(env, Puppet.saying("Seat?", call_text("book", seat="7F"), "Done."))
        assert episode.score.success and check(env)["findings"] == []
