"""A TextArena game for one player, in Gymnasium's style."""

from collections.abc import Callable
from functools import partial
from typing import Any


class TextArenaGame:
    def __init__(self, game: Any) -> None:
        self.game = game

    @staticmethod
    def fits(game: object) -> bool:
        return any(kind.__module__ == "textarena.core" for kind in type(game).__mro__)

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self.game.reset(num_players=1, seed=seed)
        state = self.game.state
        state.set_invalid_move = partial(_set_invalid_move, state.set_invalid_move)
        return self._news(), {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        is_over, info = self.game.step(action)
        if not is_over:
            return self._news(), 0.0, False, False, info
        rewards, outcomes = self.game.close()
        return self._news(), rewards[0], True, False, info | outcomes[0]

    def _news(self) -> str:
        """Its observation wrappers would repeat the whole game, which the conversation holds."""
        from textarena import ObservationType

        messages = self.game.state.get_current_player_observation()
        # Some games echo a move with their arguments out of order, and its kind as its sender.
        return "\n".join(
            text
            for sender, text, kind in messages
            if ObservationType.PLAYER_ACTION not in (sender, kind)
        )


def _set_invalid_move(method: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
    """Some games give the reward before the reason, which would make the reason their reward."""
    if len(arguments) == 2 and isinstance(arguments[1], str):
        arguments = arguments[::-1]
    method(*arguments, **keywords)
