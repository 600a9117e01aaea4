"""The lookups that four SOP-Bench procedures prescribe, as rewards."""

from mtrl_jax import ToolCall, required_steps


def _lookups(*tools, key="account_id"):
    """Each tool, for the task's own account."""
    return required_steps(lambda task: [ToolCall(tool, {key: task.data[key]}) for tool in tools])


# Sections 5.1 and 5.3.
referral_abuse_detection_v1 = _lookups("investigate_account", "analyze_traffic_patterns")
# Sections 5.1, 5.2, 5.4, 5.4.6 and 5.5.
referral_abuse_detection_v2 = _lookups(
    "investigate_account",
    "analyze_temporal_patterns",
    "analyze_traffic_patterns",
    "get_financial_impact",
    "get_violation_history",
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
