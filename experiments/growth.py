"""How a step's time and memory grow with tasks, turns and the prompt: python experiments/growth.py

The large workloads run one step, so their times include compiling the learner, and W's does not.
"""

import json
import sys
from dataclasses import replace

from workload import W, in_own_process, print_result, time_steps

WORKLOADS = {
    "W": W,
    "20 tasks": replace(W, tasks=20),
    "30 turns": replace(W, turns=30),
    "8,000-token prompt": replace(W, shared_tokens=8000 - W.task_tokens),
}

if __name__ == "__main__":
    if sys.argv[1:]:
        work = WORKLOADS[sys.argv[1]]
        print_result(time_steps(work, steps=4 if work == W else 1, rollout_timeout=3600))
    else:
        results = {}
        for name, work in WORKLOADS.items():
            results[name] = result = in_own_process(name)
            result["time_vs_w"] = result["step_s"] / results["W"]["step_s"]
            result["arithmetic_vs_w"] = work.operations / W.operations
            print(name, json.dumps(result), flush=True)
