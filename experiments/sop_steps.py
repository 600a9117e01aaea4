"""The lookups that four SOP-Bench procedures prescribe, as rewards and a demonstration."""

import json
from ast import literal_eval
from pathlib import Path

from mtrl_jax import ToolCall, exact_score, field_reward, required_steps, weighted_reward

SERVICE_LOOKUPS = Path(__file__).parent / "replay" / "customer_service.json"
NOT_TEXT = ("is_account_id_valid", "is_authenticated", "root_causes")


def _lookups(*tools, key="account_id", reward=field_reward):
    """Each tool, for the task's own account."""
    return required_steps(
        lambda task: [ToolCall(tool, {key: task.data[key]}) for tool in tools], reward
    )


# Sections 5.1 and 5.3.
referral_abuse_detection_v1 = _lookups("investigate_account", "analyze_traffic_patterns")
# Sections 5.1, 5.2, 5.4, 5.4.6 and 5.5. Section 6 demands a decision.
referral_abuse_detection_v2 = _lookups(
    "investigate_account",
    "analyze_temporal_patterns",
    "analyze_traffic_patterns",
    "get_financial_impact",
    "get_violation_history",
    reward=weighted_reward(
        answered=(0.2, lambda episode: exact_score(episode).completed), right=(0.8, field_reward)
    ),
)
# Sections 5.1 to 5.3. The risk level that section 5.6 needs is an input.
traffic_spoofing_detection = _lookups(
    "InvestigateViolations", "AnalyzeTrafficPatterns", "ValidateReferralSources", key="partner_id"
)


def _service_steps(task):
    """Sections 5.1 to 5.5. Each result says whether the procedure goes on."""
    row = task.data
    yield "validateAccount"
    if row["is_account_id_valid"] != "True":
        return
    yield "getAuthenticationDetails"
    if row["is_authenticated"] != "True":
        return
    yield from ("createSessionAndOpenTicket", "checkAccountStatus")
    if row["eligible_for_support"] != "True":
        return
    yield "checkServiceAreaOutage"
    if row["diagnostic_needed"] == "True":
        yield from ("performTechnicalDiagnostics", "executeTroubleshooting")


customer_service = required_steps(lambda task: list(_service_steps(task)))


def customer_service_demonstration(task, rng):
    """Makes the lookups that `customer_service` pays for, and gives the row's answer."""
    lookups = json.loads(SERVICE_LOOKUPS.read_text())["tools"]
    for tool in _service_steps(task):
        cells = {name: task.data[name] for name in lookups[tool]["key"]}
        yield ToolCall(tool, {n: literal_eval(c) if n in NOT_TEXT else c for n, c in cells.items()})
    return dict(task.labels)
