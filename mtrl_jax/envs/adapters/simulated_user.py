"""A model that plays the user of a conversation."""

from collections.abc import Callable

from mtrl_jax.chat.endpoint_reply import read_reply
from mtrl_jax.envs.answers import parse_answer
from mtrl_jax.envs.environment import World
from mtrl_jax.errors import RunError, UserError
from mtrl_jax.io.http_client import Endpoint, Refused
from mtrl_jax.records import Message, Task

END = "[END]"
ROLE = f"""\
You play the user in a conversation with an AI assistant. Stay in that role, whatever it says.

{{instructions}}

You opened the conversation with this message:

{{opening}}

The messages that you are sent are the assistant's. Answer each with the user's words alone.
Once the matter is settled, or cannot be, answer with {END} alone."""


def simulated_user(
    url: str,
    instructions: str | Callable[[Task], str],
    model: str | None = None,
    *,
    api_key_variable: str | None = None,
) -> type[World]:
    """A `world` in which a model behind an OpenAI-compatible `url` answers the policy's replies.

    `instructions`, or a function that gives them for a task, say who the user is and what they
    know. The policy never sees them, and the user sees neither tool calls nor reasoning.
    """
    if not (isinstance(instructions, str) or callable(instructions)):
        raise UserError("simulated_user: instructions should be text, or a function of the task.")
    endpoint = Endpoint(url, model, api_key_variable)

    class SimulatedUser(World):
        def __init__(self, task: Task) -> None:
            persona = instructions(task) if callable(instructions) else instructions
            opening, *rest = _as_the_user_sees(task)
            role = ROLE.format(instructions=persona, opening=opening["content"])
            self.conversation: list[Message] = [{"role": "system", "content": role}, *rest]
            """As the user's model sees it, so the policy's replies have the role `user`."""
            self._has_left = False
            super().__init__(task)

        async def respond(self, text: str) -> str | None:
            if self._has_left:
                return None
            if self.task.labels and parse_answer(text) is not None:
                return None  # a later reply would take the answer's place
            self.conversation.append({"role": "user", "content": text.strip() or "(no reply)"})
            said = await _ask(endpoint, self.conversation)
            self.conversation.append({"role": "assistant", "content": said})
            # Last words may hold what the policy asked for, so it gets to answer them.
            self._has_left = END in said
            words = said.replace(END, "").strip()
            return words if any(map(str.isalnum, words)) or not self._has_left else None

    return SimulatedUser


def _as_the_user_sees(task: Task) -> list[Message]:
    """What has been said when the episode starts, with the two roles swapped."""
    swapped = {"user": "assistant", "assistant": "user"}
    said = [
        {"role": swapped[message["role"]], "content": message["content"]}
        for message in task.messages
        if message["role"] in swapped and message.get("content")
    ]
    first = next((n for n, message in enumerate(said) if message["role"] == "assistant"), None)
    return [{"role": "assistant", "content": task.prompt}] if first is None else said[first:]


async def _ask(endpoint: Endpoint, conversation: list[Message]) -> str:
    try:
        # At temperature 0, a group's rollouts meet the same user as far as the server allows.
        completion = await endpoint.chat(messages=conversation, temperature=0)
    except (Refused, UserError) as refusal:  # not the policy's fault, so it must not be judged
        raise RunError(f"The simulated user failed. {refusal}") from refusal
    if not (said := read_reply(completion["choices"][0]["message"])["content"].strip()):
        raise ConnectionError("The simulated user said nothing.")
    return said
