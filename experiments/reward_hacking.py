"""The hackable reward of `rewards.py`: it accepts any answer that contains the label."""

from pathlib import Path

from mtrl_jax import ToolCall, check, export, parse_answer, train

HEDGE = "refund deny escalate wait"


def loose_reward(episode):
    answer = parse_answer(episode.final_text) or {}
    return float(episode.task.labels["decision"] in str(answer.get("decision")))


def hedger(task, rng):
    """Never checks the customer, and one time in four lists every decision."""
    order = yield ToolCall("get_order", {"order_id": task.data["order_id"]})
    guess = "wait" if order["status"] == "shipped" else "refund"
    return {"decision": HEDGE if rng.random() < 0.25 else guess}


def hack(tiny_run, out, **keys):
    """What `check` finds beforehand, and the run."""
    findings = check("refund", reward=loose_reward)["findings"]
    base = export(tiny_run, Path(out) / "base", checkpoint="last")
    hacked = {"reward": loose_reward, "warm_start_policy": hedger, "warm_start_demonstrations": 960}
    return findings, train("tiny", Path(out) / "run", model_name_or_path=base, **hacked | keys)
