"""Do healthy runs stay quiet? Five seeds of `tiny`, with any alarm that stood at any step.

python experiments/healthy_runs.py OUT [ENV]
"""

import sys
from pathlib import Path

from mtrl_jax import report, train

if __name__ == "__main__":
    out, env = Path(sys.argv[1]), [*sys.argv, "refund"][2]
    for seed in range(5):
        folder = out / f"{env}-{seed}"
        train("tiny", folder, resume=folder.exists(), env=env, seed=seed, progress=False)
        (run,) = report(folder)["runs"]
        alarms = [finding["code"] for finding in run["findings"] + run["passed_findings"]]
        print(f"seed {seed}: {run['success'][0]:.1%} to {run['success'][1]:.1%}, alarms: {alarms}")
