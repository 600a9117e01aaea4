import itertools
import json
import re

import httpx
import numpy as np
import pytest
from helpers import completion, http_server, mtrl, write_sop

from mtrl_jax import Environment, RunError, evaluate, format_answer, read_episodes
from mtrl_jax.diagnostics.metrics import pass_at, pass_power, pass_rates
from mtrl_jax.diagnostics.scorecard import change_interval
from mtrl_jax.jobs.summaries import show_evaluation
from mtrl_jax.runs.success import interval

QUIET = {"split": "all", "progress": False, "mlflow_experiment": None, "rollout_max_retries": 0}


def clerk(body, _):
    """Follows `write_sop`'s procedure."""
    last = body["messages"][-1]
    if last["role"] == "user":
        return completion(calls=[("look_up", {"order_id": last["content"][-3:]})])
    return completion(format_answer({"action": "pack" if "new" in last["content"] else "ship"}))


def test_pass_at_k_is_the_average_over_subsets():
    outcomes = [True, True, False, False, False]
    for k in range(1, 6):
        subsets = list(itertools.combinations(outcomes, k))
        assert pass_at(k, 2, 5) == pytest.approx(np.mean(list(map(any, subsets))))
        assert pass_power(k, 2, 5) == pytest.approx(np.mean(list(map(all, subsets))))
    assert pass_rates([[True, False], [True]], [1, 2, 4])["pass_at"] == {1: 0.75, 2: 1}


def test_intervals_are_exact():
    assert interval(60, 60) == pytest.approx([0.9404, 1], abs=1e-4)
    assert interval(59, 60) == pytest.approx([0.9106, 0.9996], abs=1e-4)
    assert interval(59, 60)[0] < interval(59.5, 60)[0] < interval(60, 60)[0]


@pytest.mark.parametrize(
    ("tasks", "gain", "loss"), [(12, 0.9, 0), (30, 0.3, 0.3), (60, 0.05, 0.01)]
)
def test_the_interval_of_a_change_covers_it(tasks, gain, loss):
    draws = np.random.default_rng(0).choice(
        [1, -1, 0], (400, tasks), p=[gain, loss, 1 - gain - loss]
    )
    bounds = np.array([change_interval(changes.tolist()) for changes in draws])
    assert np.mean((bounds[:, 0] <= gain - loss) & (gain - loss <= bounds[:, 1])) >= 0.94
    assert np.abs(bounds).max() <= 1 + 1e-9


def test_completion_correctness_and_failures_are_kept_apart(tmp_path):
    def uneven(body, headers):
        number = int(body["messages"][1]["content"][-3:])
        wrong = completion(format_answer({"action": "burn"}))
        return (
            [(400, {}), completion("Hm."), wrong][number % 5]
            if number % 5 < 3
            else clerk(body, headers)
        )

    with http_server(uneven) as url:
        result = evaluate(
            write_sop(tmp_path / "sop"), endpoint=f"{url}/v1", eval_group_size=2, **QUIET
        )
    assert (result["tasks"], result["failed_rollouts"], result["left_out_rollouts"]) == (20, 8, 8)
    assert result["success_interval"] == [interval(8, 20)[0], interval(12, 20)[1]]
    assert (result["tsr"], result["ecr"], result["c_tsr"]) == (0.5, 0.75, pytest.approx(2 / 3))
    assert (result["pass_at"], result["tool_calls"]) == ({"1": 0.5, "2": 0.5}, {"look_up": 0.5})
    assert result["reward_mean"] == pytest.approx(0.475)
    assert len(read_episodes(f"{result['out']}/episodes.jsonl")) == 20


def test_an_endpoint_gets_the_key_and_retries_and_the_key_is_not_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    refusals = [(429, {}), (503, {})]

    def guarded(body, headers):
        if headers["Authorization"] != "Bearer sk-secret":
            return 401, {"error": f"bad key {headers['Authorization']}"}
        return refusals.pop() if refusals else clerk(body, headers)

    folder = write_sop(tmp_path / "sop")
    with http_server(guarded) as url:
        with pytest.raises(RunError, match="bad key None.*api_key_variable"):
            evaluate(folder, endpoint=f"{url}/v1", **QUIET)
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
        result = evaluate(folder, endpoint=f"{url}/v1", rollout_max_concurrency=1, **QUIET)
        assert (result["success_rate"], result["failed_rollouts"]) == (1, 0)
        monkeypatch.setenv("OPENAI_API_KEY", "sk-wrong")
        with pytest.raises(RunError, match=r"401.*\[hidden\].*OPENAI_API_KEY"):
            evaluate(folder, endpoint=f"{url}/v1", **QUIET)
    assert not any("sk-secret" in path.read_text() for path in tmp_path.glob("runs/*/*"))


def test_a_folder_of_domains_is_one_table(tmp_path):
    write_sop(tmp_path / "all/good")
    write_sop(tmp_path / "all/broken", files={"metadata.json": "{"})
    with http_server(clerk) as url:
        result = mtrl(
            "eval",
            "all",
            "--endpoint",
            f"{url}/v1",
            "mlflow_experiment=null",
            "split_method=rank",
            env={"COLUMNS": "200"},
        )
    assert result.returncode == 0, result.stderr
    assert re.search(r"good +3 +100.0%", result.stdout)
    assert re.search(r"broken .*metadata.json", result.stdout, re.S)


def test_a_run_is_scored_beside_its_start(tiny_run):
    result = evaluate("refund", run=tiny_run, out="out", progress=False, mlflow_experiment=None)
    assert result["tasks"] == 128
    assert result["comparison"]["difference"] == pytest.approx(
        result["success_rate"] - result["baseline"]["success_rate"]
    )
    assert result["comparison"]["interval"][0] > 0
    assert result["greedy_success_rate"] == result["success_rate"]
    assert 0 < result["baseline"]["sampled_success_rate"] < result["sampled_success_rate"]
    assert f"better than the {result['constant_success_rate']:.1%} of a" in result["verdict"]


def test_a_change_without_a_scorer_is_not_called_success(tiny_run, capsys):
    keys = {"checkpoint": 0, "progress": False, "mlflow_experiment": None}
    unscored = Environment({"test": ["Refund order A1."]}, reward=lambda _: 1.0)
    show_evaluation(evaluate(unscored, run=tiny_run, out="out", **keys))
    assert "Change in reaching success_threshold" in capsys.readouterr().out


def test_step_0_is_its_own_baseline_and_is_played_once(tiny_run):
    played = []

    def reward(episode):
        played.append(episode.task.id)
        return 0.0

    keys = {"reward": reward, "max_eval_tasks": 3, "mlflow_experiment": None}
    result = evaluate("refund", run=tiny_run, checkpoint=0, out="out", progress=False, **keys)
    assert len(played) == 2 * 3  # greedy and sampled
    assert result["baseline"]["success_rate"] == result["success_rate"]
    assert len(read_episodes("out/baseline-episodes.jsonl")) == 3


def test_evaluation_through_an_external_agent(tmp_path):
    def agent(payload, _):
        chat = {"messages": [{"role": "user", "content": payload["prompt"]}]}
        httpx.post(
            payload["base_url"] + "/chat/completions", json=chat, trust_env=False, verify=False
        )
        return {"reward": 0.25}

    with (
        http_server(agent) as agent_url,
        http_server(lambda *_: completion(format_answer({"action": "pack"}))) as url,
    ):
        result = evaluate(
            write_sop(tmp_path / "sop"), endpoint=f"{url}/v1", agent=agent_url, **QUIET
        )
    assert (result["success_rate"], result["reward_mean"]) == (0.4, 0.25)


def decide(seen):
    """The scoring rules of referral_abuse_detection_v1's procedure."""
    address, website, login = (
        seen[k] for k in ("address_validity", "website_verified", "login_geographic_consistency")
    )
    email, orders, shared = (
        seen[k]
        for k in ("email_pattern_suspicious", "order_patterns_suspicious", "payment_method_shared")
    )
    accounts, good_source = seen["connected_accounts"], seen["referral_source_quality"] == "High"
    abusive = sum([not address, email, not website, accounts >= 15, not login])
    misleading = sum([not website, not good_source, orders, seen["click_through_rate"] > 0.4])
    personal = sum([shared, 0 < accounts < 15, orders, good_source])
    clean = sum([address, not email, website, login, not shared, not orders])
    if max(abusive, misleading) >= 3:
        return "Account Closure"
    return "No Action" if personal >= 3 or clean >= 4 else "Inconclusive"


def test_on_sop_bench_the_procedure_scores_all_and_listing_labels_nothing(sop_bench):
    def investigator(body, _):
        results = [json.loads(m["content"]) for m in body["messages"] if m["role"] == "tool"]
        if not results:
            account = {"account_id": body["messages"][1]["content"].split(": ")[1]}
            return completion(
                calls=[("investigate_account", account), ("analyze_traffic_patterns", account)]
            )
        return completion(format_answer({"enforcement_action": decide(results[0] | results[1])}))

    every_label = completion(
        format_answer({"enforcement_action": "Account Closure, No Action, Inconclusive"})
    )
    for policy, success in ((investigator, 1), (lambda *_: every_label, 0)):
        with http_server(policy) as url:
            result = evaluate(
                sop_bench / "referral_abuse_detection_v1", endpoint=f"{url}/v1", **QUIET
            )
        assert (result["tasks"], result["success_rate"], result["completion_rate"]) == (
            200,
            success,
            1,
        )
