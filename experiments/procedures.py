"""The procedures of reward_alone.py that are not built in, and the rewards that require lookups."""

import random
from dataclasses import replace

from mtrl_jax import Environment, Task, load_environment, required_steps

RULES = """\
You triage alerts from machines.
1. Look up the alert.
2. If its severity is low, the response is ignore.
3. If its severity is high, you must look up the machine: with no spare, the response is page, \
and with one spare or more, the response is ticket."""
REPORTS = ("Alert {} has just fired.", "What should we do about alert {}?", "Triage alert {}.")

rng = random.Random(0)
ALERTS = {
    f"E{alert}": {"severity": rng.choice(["low", "high", "high"]), "machine_id": f"M{machine}"}
    for alert, machine in zip(*(rng.sample(range(1000, 10_000), 1000) for _ in "EM"), strict=True)
}
MACHINES = {a["machine_id"]: {"spares": rng.choice([0, 0, 0, 1, 2, 4])} for a in ALERTS.values()}


def get_alert(alert_id: str) -> dict:
    """An alert's severity, and its machine."""
    return ALERTS[alert_id]


def get_machine(machine_id: str) -> dict:
    """How many spares a machine has."""
    return MACHINES[machine_id]


def response(alert):
    if alert["severity"] == "low":
        return "ignore"
    return "ticket" if MACHINES[alert["machine_id"]]["spares"] else "page"


def alert_lookups(task):
    return ["get_alert"] if task.labels["response"] == "ignore" else ["get_alert", "get_machine"]


def moderation_lookups(task):
    needs_strikes = task.labels["post"] in ("hide", "remove")
    return ["scan_post", "get_author"] if needs_strikes else ["scan_post"]


alerts = Environment(
    [Task(rng.choice(REPORTS).format(i), {"response": response(a)}) for i, a in ALERTS.items()],
    [get_alert, get_machine],
    instructions=RULES,
)
alerts_with_steps = replace(alerts, reward=required_steps(alert_lookups))
moderation_with_steps = replace(
    load_environment("moderation"), reward=required_steps(moderation_lookups)
)
