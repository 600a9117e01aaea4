"""An agent for the refund task, written with the plain OpenAI client.

python examples/openai_agent.py --port 8080 [--stream]
mtrl train tiny agent=http://127.0.0.1:8080/rollout
"""

import argparse
import json

import openai
import uvicorn
from fastapi import FastAPI

from mtrl_jax import load_environment, parse_answer

# Borrowed to keep this short. Your agent has its own tools, prompt and reward.
env = load_environment("refund")
TOOLS = {tool.name: tool for tool in env.tools}
TASKS = {task.prompt: task for task in env.all_tasks}

app = FastAPI()
client = openai.AsyncOpenAI(api_key="unused", max_retries=0)


@app.post("/rollout")
async def rollout(payload: dict) -> dict:
    task = TASKS[payload["prompt"]]
    policy = client.with_options(base_url=payload["base_url"])
    messages = env.opening(task)
    while True:
        reply = await ask(policy, messages)
        messages.append(reply.model_dump(include={"role", "content", "tool_calls"}))
        if not reply.tool_calls:
            return {"reward": float(parse_answer(reply.content or "") == task.labels)}
        for call in reply.tool_calls:
            messages.append(
                {"role": "tool", "tool_call_id": call.id, "content": run(call.function)}
            )


async def ask(policy, messages):
    request = {
        "model": "default",
        "messages": messages,
        "tools": [t.schema for t in TOOLS.values()],
    }
    if not options.stream:
        return (await policy.chat.completions.create(**request)).choices[0].message
    async with policy.chat.completions.stream(**request) as stream:
        await stream.until_done()
        return stream.current_completion_snapshot.choices[0].message


def run(function) -> str:
    try:
        return json.dumps(TOOLS[function.name].run(json.loads(function.arguments)))
    except (KeyError, ValueError) as error:
        return f"Error: {error}"  # the model's mistake, for the model to read


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--stream", action="store_true")
    options = parser.parse_args()
    uvicorn.run(app, host="127.0.0.1", port=options.port, log_level="warning")
