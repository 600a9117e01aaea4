"""What each command prints when it ends, from the same result that --json gives."""

import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from mtrl_jax.diagnostics.alarms import blind_spots
from mtrl_jax.diagnostics.transcripts import message_text
from mtrl_jax.diagnostics.verdict import verdict
from mtrl_jax.io.display import Display
from mtrl_jax.records import Finding
from mtrl_jax.redaction import printable

Result = Mapping[str, Any]
WAYS = ("greedy", "sampled")


def show_train(result: Result) -> None:
    out, rows = Display(results=True), result["metrics"]
    if validated := [row for row in rows if "val/reward/mean" in row]:
        ends = validated[0], validated[-1]
        measures = {
            **(
                {f"success, {way}": (f"val/{way}_success_rate", _percent) for way in WAYS}
                if all("val/sampled_success_rate" in row for row in ends)
                else {"success": ("val/success_rate", _percent)}
            ),
            "constant answer": ("val/constant_success_rate", _percent),
            "reward": ("val/reward/mean", _number),
            "turns": ("val/turns/mean", _number),
        }
        header = [
            f"{ends[1]['val/reward/num_prompts']} held-out tasks",
            f"after step {ends[0]['step']}" if ends[0]["step"] else "before RL",
            f"after step {ends[1]['step']}",
        ]
        lines = [
            [title, *(form(row.get(key)) for row in ends)]
            for title, (key, form) in measures.items()
        ]
        out.table(_table(header, lines))
    out.say(verdict(rows))
    _show_alarms(out, result["findings"], result["passed_findings"], blind_spots(rows))
    if (best := result["best_step"]) is not None and best != rows[-1]["step"]:
        out.say(f"Step {best} did best on validation, so eval, export and serve take that one.")
    if usage := result["usage"]:
        counts = (
            f"{usage[f'usage/{kind}_tokens']:,} {kind}"
            for kind in ("prefill", "cached", "sample", "train")
        )
        cost = f"; cost {usage['usage/cost']:.4g}" if "usage/cost" in usage else ""
        out.say(f"Tokens:  {', '.join(counts)}{cost}")
    out.say(f"Run:     {result['out']}\nReport:  {result['out']}/report.html")
    if (uri := result["mlflow_uri"]) and uri.startswith("sqlite:"):
        out.say(
            f"Traces:  MLFLOW_DISABLE_TELEMETRY=true {_program('mlflow')} ui "
            f"--backend-store-uri {shlex.quote(uri)}"
        )
    elif uri:
        out.say("Traces:  in MLflow, at MLFLOW_TRACKING_URI")


def show_evaluation(result: Result) -> None:
    out = Display(results=True)
    if "domains" in result:
        _show_domains(out, result["domains"])
    else:
        cards = (
            {"start": result["baseline"], f"step {result['step']}": result}
            if "baseline" in result
            else {"policy": result}
        )
        columns = [_scorecard_lines(card) for card in cards.values()]
        titles = dict.fromkeys(title for column in reversed(columns) for title in column)
        lines = [[title, *(column.get(title, "-") for column in columns)] for title in titles]
        out.table(_table([f"{result['tasks']} tasks ({result['split']})", *cards], lines))
        if change := result.get("comparison"):
            low, high = (f"{100 * end:+.1f}" for end in change["interval"])
            rate = "reaching success_threshold" if result["success_rate"] is None else "success"
            out.say(
                f"Change in {rate}: {100 * change['difference']:+.1f} points (95% interval "
                f"{low} to {high}); better on {change['better']} tasks, worse on {change['worse']}."
            )
        out.say(result["verdict"])
        if result["first_failure"]:
            out.say(f"First failure: {result['first_failure']}", "yellow")
    out.say(f"Results and episodes: {result['out']}")


def show_check(result: Result) -> None:
    out = Display(results=True)
    splits = ", ".join(f"{count} {name}" for name, count in result["splits"].items())
    out.say(f"Tasks:    {result['tasks']} ({splits})")
    for title, key in {
        "Inputs: ": "input_columns",
        "Outputs:": "output_columns",
        "Tools:  ": "tools",
    }.items():
        out.say(f"{title}  {', '.join(result[key]) or 'none'}")
    lines = [
        ["best constant answer (all tasks)", "-", _percent(result["constant_success"])],
        ["predictor without tools (all tasks)", "-", _percent(result["no_tools_success"])],
    ]
    played = result.get("policies", {}) | (
        {"the model": result["baseline"]} if "baseline" in result else {}
    )
    lines += [
        [name, _number(p["reward_mean"]), _percent(p["success_rate"])] for name, p in played.items()
    ]
    out.table(_table(["policy (on a sample of tasks, unless stated)", "reward", "success"], lines))
    if foothold := result.get("foothold"):
        out.say(
            "Foothold:  {verdict}. Of {tasks} tasks, the model solved {solved} at least once, and "
            "{with_signal} gave rewards that differ.".format(
                verdict="yes" if foothold["solved"] else "no", **foothold
            )
        )
        out.say(
            "Suggested: " + " ".join(f"{key}={value}" for key, value in result["suggested"].items())
        )
    _show_findings(out, result["findings"], "No findings.")
    if result["score_is_reward"]:
        out.say("The score is the reward itself, so it cannot show that reward being hacked.")


def show_report(result: Result) -> None:
    out = Display(results=True)
    for run in result["runs"]:
        out.say(f"{run['name']}: {run['steps']} steps", "bold")
        out.say(run["verdict"])
        _show_alarms(out, run["findings"], run["passed_findings"], run["blind_spots"])
    out.say(f"Report: {result['report']}")


def show_sweep(result: Result) -> None:
    from mtrl_jax.diagnostics import sweep_page

    out, rows = Display(results=True), sweep_page.table(result)
    names = list(map(sweep_page.values_of, result["rows"]))
    # The rest would not fit a console.
    header = [
        h for h in rows[0] if h.startswith(("Seeds", "Start", "Success at", "Reward at", "Mean"))
    ]
    lines = ([name, *map(row.get, header)] for name, row in zip(names, rows, strict=True))
    out.table(_table(["Setting", *header], lines))
    for name, row in zip(names, rows, strict=True):
        if row["Alarms"] != "-":
            out.say(f"Alarms of {name}: {row['Alarms']}.", "yellow")
    for sentence in sweep_page.conclusions(result):
        out.say(sentence)
    out.say(f"Table:   {result['out']}/table.md\nFigure:  {result['out']}/figure.png")


def show_episodes(result: Result) -> None:
    """Episodes that read the same are shown once, and so are instructions."""
    out, instructions = Display(results=True), set()
    alike: dict[str, list[Result]] = {}
    for episode in result["episodes"]:
        lines = [(m["role"], message_text(m)) for m in episode["messages"]]
        alike.setdefault(repr({**episode, "messages": lines}), []).append(episode)
    for episode, *copies in alike.values():
        outcome = {True: "success", False: "failure", None: "no score"}[episode["success"]]
        facts = [
            f"Task {episode['task']}",
            episode["split"] + f" at step {episode['step']}" * (episode["step"] is not None),
            "no reward" if episode["reward"] is None else f"reward {episode['reward']:.3g}",
            outcome,
            episode["ending"].replace("_", " ") * (episode["ending"] != "finished"),
            f"{len(copies) + 1} times" * bool(copies),
        ]
        style = {"success": "bold green", "failure": "bold red"}.get(outcome, "bold")
        out.say(", ".join(filter(None, facts)), style)
        lines = []
        for message in episode["messages"]:
            role, text = message["role"], message_text(message)
            lines += [("reasoning", message.get("reasoning_content"))] * (
                "reasoning_content" in message
            )
            lines.append(
                (role, "(as above)" if role == "system" and text in instructions else text)
            )
            instructions |= {text} if role == "system" else set()
        labels = ", ".join(f"{name}: {value}" for name, value in episode["labels"].items())
        lines += [line for line in (("label", labels), ("error", episode["error"])) if line[1]]
        for role, text in lines:
            indented = text.replace("\n", "\n" + " " * 13)
            out.say(f"  {role + ':':11}{indented}", "blue" if role == "assistant" else "")
        out.say("")
    out.say(f"Episodes: {len(result['episodes'])}")


def show_export(result: Result) -> None:
    Display(results=True).say(f"Exported to {result['out']}")


def _show_domains(out: Display, domains: Mapping[str, Result]) -> None:
    header = ["domain", "tasks", "TSR", "95% interval", "constant", "ECR", "C-TSR", "failed"]
    lines = [
        [name, f"error: {row['error']}"]
        if "error" in row
        else [
            name,
            row["tasks"],
            _percent(row["tsr"]),
            _interval(row),
            _percent(row["constant_success_rate"]),
            _percent(row["ecr"]),
            _percent(row["c_tsr"]),
            row["failed_rollouts"],
        ]
        for name, row in domains.items()
    ]
    out.table(_table(header, lines))


def _scorecard_lines(card: Result) -> dict[str, str]:
    lines = {
        "success (TSR)": _percent(card["success_rate"]),
        "  95% interval": _interval(card),
        **{f"  {way}": _percent(card[f"{way}_success_rate"]) for way in WAYS},
        "constant answer": _percent(card["constant_success_rate"]),
        "gave an answer (ECR)": _percent(card["completion_rate"]),
        "success when answered (C-TSR)": _percent(card["c_tsr"]),
        **({"fields right": _percent(card["field_accuracy"])} if card["fields"] else {}),
        **{f"  {name}": _percent(rate) for name, rate in card["fields"].items()},
        "reward": _number(card["reward_mean"]),
    }
    for k in card["pass_at"] if len(card["pass_at"]) > 1 else ():
        lines[f"pass@{k}, pass^{k}"] = (
            f"{_percent(card['pass_at'][k])}, {_percent(card['pass_power'][k])}"
        )
    return lines | {
        "turns": _number(card["turns"]["mean"]),
        "tokens per reply": _number(card["tokens"]["response_mean"] or None),
        **{f"calls to {name}": _number(calls) for name, calls in card["tool_calls"].items()},
        "calls that failed": _percent(card["tool_error_frac"]),
        **{
            name.replace("_", " "): _percent(share)
            for name, share in card["budget_exhausted"].items()
        },
        "failed rollouts": f"{card['failed_rollouts']} of {card['rollouts']}",
        **{
            name.replace("_", " "): str(card[name])
            for name in (
                "left_out_rollouts",
                "crashed_rollouts",
                "scorer_failures",
                "retried_attempts",
            )
            if card[name]
        },
    }


def _show_alarms(
    out: Display, findings: Sequence[Result], passed: Sequence[Result], unseen: Iterable[str]
) -> None:
    if findings or not passed:
        _show_findings(out, findings, "No alarms.")
    for finding in passed:
        out.say(f"Until step {finding['step']}, {finding['code']}: {finding['message']}", "yellow")
    for blind_spot in unseen:
        out.say(blind_spot)


def _show_findings(out: Display, findings: Sequence[Mapping[str, Any]], otherwise: str) -> None:
    for finding in findings:
        out.finding(Finding(**finding))
    if not findings:
        out.say(otherwise, "green")


def _table(header: Sequence[str], lines: Iterable[Sequence[Any]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for index, title in enumerate(header):
        table.add_column(
            printable(title),
            justify="right" if index else "left",
            overflow="fold",
            no_wrap=not index,
        )
    for line in lines:
        table.add_row(*(printable(str(cell)) for cell in line))
    return table


def _program(name: str) -> str:
    """`make demo` runs from an environment that the shell has not activated."""
    beside_python = Path(sys.executable).with_name(name)
    return (
        name
        if shutil.which(name) or not beside_python.exists()
        else shlex.quote(str(beside_python))
    )


def _interval(card: Result) -> str:
    return " to ".join(map(_percent, card["success_interval"] or [None]))


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"
