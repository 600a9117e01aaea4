"""Agents behind URLs, driven by SageMaker MTRL's protocol."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any

from mtrl_jax.errors import UserError
from mtrl_jax.io.http_client import check_url, public_part, send
from mtrl_jax.redaction import hide_secrets
from mtrl_jax.rollouts.rollout import Rollout
from mtrl_jax.rollouts.runner import AgentFailed
from mtrl_jax.serving.app import listen, parse_json, serving, url_of
from mtrl_jax.serving.rollout_server import RolloutServer, Session
from mtrl_jax.settings import RolloutSettings

JOB_ARN = "arn:aws:sagemaker:local:000000000000:job/mtrl"
"""The SDK wants one. It names nothing."""
REPLY_GRACE_S = 2.0
REST_S = 5.0
"""How long an agent that cannot be reached is passed over."""
_UNAVAILABLE = (408, 429, 502, 503, 504)


class ExternalAgents:
    """An agent for the runner that hands each rollout to the least busy URL."""

    def __init__(self, settings: RolloutSettings, urls: Sequence[str]) -> None:
        self._settings, self._server = settings, RolloutServer()
        self._busy = {check_url(url, "agent"): 0 for url in urls}
        self._resting_until = dict.fromkeys(self._busy, 0.0)
        self._resources = AsyncExitStack()
        if settings.rollout_server_url:
            check_url(settings.rollout_server_url, "rollout_server_url")
        elif settings.rollout_server_host in ("0.0.0.0", "::", ""):
            raise UserError(
                "Set rollout_server_url to the address at which agents reach this machine."
            )
        # Now, rather than after the warm start.
        listen(settings.rollout_server_host, settings.rollout_server_port).close()

    async def __aenter__(self) -> None:
        settings = self._settings
        listener = listen(settings.rollout_server_host, settings.rollout_server_port)
        self.endpoint = (settings.rollout_server_url or url_of(listener)).rstrip("/")
        await self._resources.enter_async_context(serving(self._server.app, listener))

    async def __aexit__(self, *_: object) -> None:
        await self._resources.aclose()

    async def __call__(self, rollout: Rollout) -> Any:
        now = time.monotonic()
        url = min(self._busy, key=lambda url: (self._resting_until[url] > now, self._busy[url]))
        self._busy[url] = self._busy.pop(url) + 1  # to the back, so that ties take turns
        with self._server.session(rollout) as session:
            request = asyncio.create_task(self._request(url, session))
            try:
                outcome = await session.outcome
                # Hanging up on an agent that is about to answer would fill its log with errors.
                await asyncio.wait([request], timeout=REPLY_GRACE_S)
            finally:
                self._busy[url] -= 1
                request.cancel()
        if isinstance(outcome, Exception):
            said = request.result() if request.done() and not request.cancelled() else ""
            # An agent's error may quote its own request.
            text = hide_secrets((said or str(outcome))[:4000].replace(session.id, "[id]"))
            raise type(outcome)(text[:400])
        if (
            session.told_to_stop
            and isinstance(outcome, list)
            and len(outcome) == len(rollout.turns) + 1
        ):
            with suppress(TypeError):  # the agent counted the empty reply that stopped it as a turn
                return [*outcome[:-2], outcome[-2] + outcome[-1]]
        return outcome

    async def _request(self, url: str, session: Session) -> str:
        """Start the rollout, and act on the reply. Returns what went wrong, if anything."""
        problem, body = "", None
        kind: type[Exception] = AgentFailed
        try:
            reply = await send(url, self._payload(session))
            with suppress(UserError):
                body = parse_json(reply.content)
            body = body if isinstance(body, dict) else {}
            if not reply.is_success or body.get("status") == "error":
                problem = f"{public_part(url)} answered {reply.status_code}: {reply.text}"
                # A 500 is what an agent's own exception becomes.
                kind = ConnectionError if reply.status_code in _UNAVAILABLE else AgentFailed
            elif "reward" in body:
                session.settle([None] if body["reward"] is None else body["reward"])
            elif body.get("status") == "done":
                session.settle(None)
        except ConnectionError as error:
            problem, kind = str(error), ConnectionError
            self._resting_until[url] = time.monotonic() + REST_S
        if problem:
            session.settle(kind(problem))
        return problem

    def _payload(self, session: Session) -> dict[str, Any]:
        sampling = session.rollout.sampling
        return {
            "prompt": session.rollout.task.prompt,
            "metadata": {"jobArn": JOB_ARN, "rolloutId": session.id, "endpoint": self.endpoint},
            "inferenceParams": {
                "temperature": sampling.temperature,
                "topP": sampling.top_p,
                "maxTokens": sampling.max_tokens,
            },
            "base_url": f"{self.endpoint}/rollouts/{session.id}/v1",
        }
