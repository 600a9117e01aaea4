"""The rollout server: chat completions and SageMaker MTRL's callbacks, for external agents."""

import asyncio
import json
import secrets
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

from fastapi import Request, Response
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from mtrl_jax.records import Turn
from mtrl_jax.rollouts.responders import OnText
from mtrl_jax.rollouts.rollout import EpisodeOver, Rollout
from mtrl_jax.rollouts.runner import AgentFailed
from mtrl_jax.serving.app import json_response, model_list, new_app, read_body
from mtrl_jax.serving.chat_request import ChatRequest
from mtrl_jax.serving.openai_api import complete

ID_HEADER = "X-Amzn-SageMaker-Trajectory-Id"
REMEMBERED_IDS = 20_000
"""How many finished rollouts can still be told from unknown ones."""
_FINISHED = "The trajectory is not in valid status: the rollout has finished."


class Completion(BaseModel):
    TrajectoryId: str
    Status: Literal["ready", "failed"] = "ready"


class Rewards(BaseModel):
    TrajectoryId: str
    Rewards: list[Any] = Field(min_length=1)


class Session:
    """One open rollout. The first outcome that arrives stands."""

    def __init__(self, rollout: Rollout) -> None:
        self.rollout, self.id = rollout, secrets.token_hex(16)
        self.completed = self.told_to_stop = False
        self.outcome: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.calls: set[asyncio.Task[Any]] = set()

    def settle(self, outcome: Any) -> None:
        """`outcome` is a reward, None for the environment's reward, or an exception."""
        self.completed = True
        if not self.outcome.done():
            self.outcome.set_result(outcome)

    @property
    def token_text(self) -> Callable[[int], str] | None:
        return getattr(self.rollout.responder, "token_text", None)

    def refuse_other_kwargs(self, asked: ChatRequest) -> None:
        """Every turn of a job is rendered alike, so that its policy is scored as it was trained."""
        recipe_kwargs = getattr(self.rollout.responder, "template_kwargs", {})
        for key, value in asked.chat_template_kwargs.items():
            if key not in recipe_kwargs or recipe_kwargs[key] != value:
                raise HTTPException(
                    400,
                    f"chat_template_kwargs: '{key[:80]}' differs from the recipe's, which are "
                    f"{json.dumps(recipe_kwargs)}. Set it in the recipe.",
                )

    async def chat(self, asked: ChatRequest, _: int, on_text: OnText | None) -> Turn:
        task: Any = asyncio.current_task()
        self.calls.add(task)
        try:
            return await self.rollout.take_turn(
                asked.messages,
                asked.offered_tools,
                asked.token_cap,
                asked.stop,
                on_text,
                asked.choice,
            )
        except ConnectionError as outage:  # of the endpoint that is being evaluated
            self.settle(outage)
            raise HTTPException(503, str(outage)) from outage
        except EpisodeOver:
            if self.told_to_stop:
                self.settle(None)
                raise HTTPException(400, _FINISHED) from None
            # An error would crash most agents, and the episode would escape its low reward.
            self.told_to_stop = True
            return Turn((), {"role": "assistant", "content": ""})
        finally:
            self.calls.discard(task)


class RolloutServer:
    def __init__(self) -> None:
        self._open: dict[str, Session] = {}
        self._finished: OrderedDict[str, None] = OrderedDict()
        self.app = new_app()
        for prefix in ("", "/rollouts/{rollout_id}"):
            self.app.post(f"{prefix}/v1/chat/completions")(self._chat)
            self.app.get(f"{prefix}/v1/models")(self._models)
        self.app.post("/complete-rollout")(self._complete)
        self.app.post("/update-reward")(self._reward)

    @contextmanager
    def session(self, rollout: Rollout) -> Iterator[Session]:
        session = Session(rollout)
        self._open[session.id] = session
        try:
            yield session
        finally:
            session.completed = True
            del self._open[session.id]
            self._finished[session.id] = None
            if len(self._finished) > REMEMBERED_IDS:
                self._finished.popitem(last=False)
            for call in session.calls:
                call.cancel()

    def _find(self, rollout_id: str) -> Session | None:
        """None for a rollout that has finished."""
        if rollout_id not in self._open and rollout_id not in self._finished:
            raise HTTPException(
                404, f"Unknown rollout. Use the request's base_url, or send {ID_HEADER}."
            )
        return self._open.get(rollout_id)

    async def _models(self) -> Response:
        return model_list("default")

    async def _chat(self, request: Request) -> Response:
        rollout_id = request.path_params.get("rollout_id") or request.headers.get(ID_HEADER, "")
        session = self._find(rollout_id)
        asked = await read_body(request, ChatRequest)
        if session is None or session.completed:
            raise HTTPException(400, _FINISHED)
        if asked.n > 1:
            raise HTTPException(400, "n: a turn has one reply. group_size sets the attempts.")
        session.refuse_other_kwargs(asked)
        return await complete(request, asked, partial(session.chat, asked), session.token_text)

    async def _complete(self, request: Request) -> Response:
        report = await read_body(request, Completion)
        if (session := self._find(report.TrajectoryId)) and not session.completed:
            session.completed = True
            if report.Status == "failed":
                session.settle(AgentFailed("The agent reported that the rollout failed."))
        return json_response({})

    async def _reward(self, request: Request) -> Response:
        report = await read_body(request, Rewards)
        if session := self._find(report.TrajectoryId):
            session.settle(report.Rewards)
        return json_response({})
