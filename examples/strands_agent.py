"""A Strands agent for the refund task, written as for SageMaker MTRL, in an AgentCore app.

python examples/strands_agent.py --port 8080
mtrl train tiny agent=http://127.0.0.1:8080/invocations
"""

import argparse
import os
from pathlib import Path

# The SDK signs a token for each callback. These keep it from looking for real keys, or for AWS.
os.environ.setdefault("AWS_ACCESS_KEY_ID", "dummy")
os.environ.setdefault("AWS_SECRET_ACCESS_KEY", "dummy")
os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
os.environ.setdefault("RFT_RUNTIME_ENDPOINT", "http://127.0.0.1:9")
os.environ.setdefault(
    "SAGEMAKER_USER_CONFIG_OVERRIDE", str(Path(__file__).parent / "sagemaker.yaml")
)
os.environ.setdefault("OTEL_SDK_DISABLED", "true")

from bedrock_agentcore.runtime import BedrockAgentCoreApp
from sagemaker.train.rft import sagemaker_rft_handler
from sagemaker.train.rft.adapters.strands import wrap_model
from strands import Agent, tool
from strands.models.openai import OpenAIModel
from strands.types.exceptions import MaxTokensReachedException

from mtrl_jax import load_environment, parse_answer

# Borrowed to keep this short. Your agent has its own tools, prompt and reward.
env = load_environment("refund")
TOOLS = {each.name: each for each in env.tools}
TASKS = {task.prompt: task for task in env.all_tasks}

app = BedrockAgentCoreApp()


@tool
def get_order(order_id: str) -> dict:
    """An order's status, and who received it."""
    return TOOLS["get_order"].run({"order_id": order_id})


@tool
def get_customer(customer_id: str) -> dict:
    """A customer's standing."""
    return TOOLS["get_customer"].run({"customer_id": customer_id})


@app.entrypoint
@sagemaker_rft_handler
async def invoke(payload: dict) -> dict:
    task = TASKS[payload["prompt"]]
    client = {"api_key": "unused", "base_url": payload["metadata"]["endpoint"] + "/v1"}
    # Strands would reword the schemas, and `tiny` follows only the prompt of its warm start.
    schemas = {"tools": [each.schema for each in env.tools]}
    agent = Agent(
        model=wrap_model(OpenAIModel(client_args=client, model_id="default", params=schemas)),
        tools=[get_order, get_customer],
        system_prompt=env.opening(task)[0]["content"],
        callback_handler=None,
    )
    try:
        answer = str(await agent.invoke_async(task.prompt))
    except MaxTokensReachedException:
        answer = ""  # rambling earns 0; as a failure it would go unpunished
    return {"reward": float(parse_answer(answer) == task.labels)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, default=8080)
    app.run(host="127.0.0.1", port=parser.parse_args().port)
