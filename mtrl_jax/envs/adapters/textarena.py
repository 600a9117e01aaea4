"""A TextArena game for one player, in Gymnasium's style."""

from typing import Any


class TextArenaGame:
    def __init__(self, game: Any) -> None:
        self.game = game

    @staticmethod
    def fits(game: object) -> bool:
        return any(kind.__module__ == "textarena.core" for kind in type(game).__mro__)

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        self.game.reset(num_players=1, seed=seed)
        return self._news(), {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        is_over, info = self.game.step(action)
        if not is_over:
            return self._news(), 0.0, False, False, info
        rewards, outcomes = self.game.close()
        return self._news(), rewards[0], True, False, info | outcomes[0]

    def _news(self) -> str:
        """Its observation wrappers would repeat the whole game, which the conversation holds."""
        messages = self.game.state.get_current_player_observation()
        return "\n".join(text for _, text, kind in messages if kind.name != "PLAYER_ACTION")
