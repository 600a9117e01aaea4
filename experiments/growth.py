"""How a step's time and memory grow with its episodes' length: python experiments/growth.py [NAME]

The large workloads run one step, so their times include compiling the learner, and W's does not.
"""

import json
import sys
from dataclasses import replace

from workload import LIKE_CUSTOMER_SERVICE, W, in_own_process, print_result, time_steps

WORKLOADS = {
    "W": W,
    "50 turns": replace(W, turns=50),
    "like customer_service": LIKE_CUSTOMER_SERVICE,
}

if __name__ == "__main__":
    if sys.argv[1:]:
        work = WORKLOADS[sys.argv[1]]
        print_result(time_steps(work, steps=4 if work == W else 1))
    else:
        results = {}
        for name, work in WORKLOADS.items():
            results[name] = result = in_own_process(name)
            result["time_vs_w"] = result["step_s"] / results["W"]["step_s"]
            result["arithmetic_vs_w"] = work.operations / W.operations
            print(name, json.dumps(result), flush=True)
