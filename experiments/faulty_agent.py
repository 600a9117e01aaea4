"""An external agent of which one rollout in ten misbehaves: python faulty_agent.py PORT"""

import asyncio
import contextlib
import itertools
import json
import sys
from collections import Counter

import httpx
import uvicorn
from fastapi import FastAPI, Request, Response

FAULTS = ("crash", "hang", "disconnect", "report twice")
app, numbers, played = FastAPI(), itertools.count(), Counter()


async def send(url, body):
    # A client each, since httpx's pool is slow with many connections.
    async with httpx.AsyncClient(verify=False, trust_env=False, timeout=None) as client:
        await client.post(url, json=body)


@app.get("/played")
async def count():
    return played


@app.post("/rollout")
async def rollout(request: Request):
    payload, number = await request.json(), next(numbers)
    fault = FAULTS[number // 10 % len(FAULTS)] if number % 10 == 0 else "none"
    played[fault] += 1
    url = payload["base_url"] + "/chat/completions"
    chat = {"messages": [{"role": "user", "content": payload["prompt"]}], "max_tokens": 6}
    if fault == "disconnect":
        async with httpx.AsyncClient(verify=False, trust_env=False, timeout=None) as client:
            with contextlib.suppress(httpx.HTTPError):
                async with client.stream(
                    "POST", url, json=chat | {"stream": True, "max_tokens": 40}
                ) as reply:
                    await anext(reply.aiter_lines())
        return Response(json.dumps({"status": "error"}))
    await send(url, chat)
    if fault == "crash":
        return Response("crashed", 500)
    if fault == "hang":
        while not await request.is_disconnected():
            await asyncio.sleep(0.5)
        return {}
    endpoint, named = (
        payload["metadata"]["endpoint"],
        {"TrajectoryId": payload["metadata"]["rolloutId"]},
    )
    for reward in (number % 2, 99) if fault == "report twice" else (number % 2,):
        await send(f"{endpoint}/complete-rollout", named | {"Status": "ready"})
        await send(f"{endpoint}/update-reward", named | {"Rewards": [reward]})
    return {}


uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="error")
