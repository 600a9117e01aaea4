"""What is known of a finished run, from its folder."""

from typing import Any

from mtrl_jax.diagnostics import stuck
from mtrl_jax.diagnostics.alarms import History, blind_spots, diagnose, standing_alarms
from mtrl_jax.diagnostics.metrics import constant_success
from mtrl_jax.diagnostics.verdict import closing_findings, verdict
from mtrl_jax.errors import UserError
from mtrl_jax.records import Finding
from mtrl_jax.runs.best import best_step
from mtrl_jax.runs.folder import RunFolder
from mtrl_jax.runs.success import missing_task_findings


def history_of(folder: RunFolder) -> History:
    """Format 1 did not log the constant answer, but its episodes hold the labels."""
    recipe, rows = folder.recipe(), folder.metrics()
    for row in [row for row in rows if "val/success_rate" in row][-1:]:
        if "val/constant_success_rate" not in row:
            tasks = [group[0].task for group in folder.episodes("val", row["step"])]
            row["val/constant_success_rate"] = constant_success(tasks)
    return History(recipe, rows)


def summarise(name: str, folder: RunFolder, history: History) -> dict[str, Any]:
    if not (rows := history.rows):
        raise UserError(f"{folder.path} has no finished step yet.")
    groups = folder.episodes("train", rows[-1]["step"])
    standing = diagnose(history.recipe, rows, groups)
    is_explained = any(finding.code == "no_signal" for finding in standing)
    standing += closing_findings(
        rows, "" if is_explained else stuck.explain(history.recipe, groups)
    )
    standing += [Finding(**finding) for finding in folder.notes().get("findings", ())]
    passed = {}
    for end in range(1, len(rows)):
        for finding in standing_alarms(history.until(end)):
            passed[finding.code] = vars(finding) | {"step": rows[end - 1]["step"]}
    validated = [row for row in rows if "val/reward/mean" in row]
    for row in [row for row in validated if row.get("val/missing_tasks")][-1:]:
        played = folder.episodes("val", row["step"])
        for finding in missing_task_findings(played, f"at step {row['step']}"):
            passed[finding.code] = vars(finding) | {"step": row["step"]}
            if row is validated[-1]:
                standing.append(finding)

    def ends(metric: str) -> list[float] | None:
        values = history.series(metric).tolist()
        return [values[0], values[-1]] if values else None

    best = best_step(rows, [row["step"] for row in rows])
    return {
        "name": name,
        "path": str(folder.path),
        "steps": rows[-1]["step"],
        "seconds": float(history.series("timing_s/step").sum()),
        "success": ends("val/success_rate"),
        **{f"{way}_success": ends(f"val/{way}_success_rate") for way in ("greedy", "sampled")},
        "constant_success": [None, *history.series("val/constant_success_rate").tolist()][-1],
        "verdict": verdict(rows),
        "reward": ends("val/reward/mean"),
        "held_out_tasks": int(history.lately("val/reward/num_prompts")),
        "best_step": best,
        "made_by": folder.notes().get("made_by", []),
        "best_success": next((r.get("val/success_rate") for r in rows if r["step"] == best), None),
        "findings": list(map(vars, standing)),
        "blind_spots": list(blind_spots(rows)),
        "passed_findings": [
            f for code, f in passed.items() if code not in {s.code for s in standing}
        ],
    }
