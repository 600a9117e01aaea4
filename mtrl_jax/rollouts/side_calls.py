"""Which of an agent's calls ends the task's own conversation."""

from collections.abc import Iterator, Sequence

from mtrl_jax.chat.messages import reply_key
from mtrl_jax.envs.answers import parse_answer
from mtrl_jax.records import Message, Task, Turn, shared_length


def added_messages(turns: Sequence[Turn]) -> Iterator[tuple[Turn, int, Message]]:
    """Each turn's messages, with their indices, from where they differ from the turn before."""
    previous: Sequence[Message] = []
    for turn in turns:
        for index in range(shared_length(previous, turn.messages), len(turn.messages)):
            yield turn, index, turn.messages[index]
        previous = turn.messages


def final_turn(task: Task, turns: Sequence[Turn]) -> int:
    """-1, unless the last call was an aside, such as one that titles the chat.

    A rival is the end of another conversation that gives an answer, or ran beside the last call.
    """
    if len(turns) < 2:
        return -1
    continued = {
        (index, reply_key(message))
        for _, index, message in added_messages(turns)
        if message["role"] == "assistant"
    }

    def answers(turn: Turn) -> bool:
        return bool(task.labels) and parse_answer(turn.reply["content"]) is not None

    def rank(index: int) -> tuple[float, ...]:
        turn = turns[index]
        asked = [m["content"].strip() for m in turn.messages if m["role"] == "user"]
        prompt = (task.messages[-1]["content"] if task.messages else task.prompt).strip()
        ran_beside = turn.ended > turns[-1].started
        # Only between calls that race does the wording decide. Else the later one has the say.
        wording = prompt in asked, any(prompt in text for text in asked), -len(asked)
        return answers(turn), ran_beside, *(wording if ran_beside else (0, 0, 0)), turn.started

    rivals = [
        index
        for index, turn in enumerate(turns[:-1])
        if (len(turn.messages), reply_key(turn.reply)) not in continued
    ]
    return max([-1, *rivals], key=rank)
