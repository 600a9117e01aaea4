"""Steps per hour with slow tools, at staleness 0 and 3.

python experiments/async_speed.py RUN OUT    (RUN is a run of `tiny`, for its warm start)
"""

import math
import random
import sys
import time
from dataclasses import replace
from pathlib import Path

from mtrl_jax import load_environment, train

STEPS = 30


def with_slow_tools(name, median_s):
    def slowed(tool):
        def run(arguments):
            time.sleep(random.lognormvariate(math.log(median_s), 1))
            return tool.run(arguments)

        return replace(tool, run=run)

    env = load_environment(name)
    return replace(env, tools=list(map(slowed, env.tools)))


def measure(tiny_run, out, staleness):
    random.seed(0)
    rows = train(
        "tiny",
        Path(out) / f"staleness-{staleness}",
        env=with_slow_tools("refund", median_s=0.3),
        warm_start_from=tiny_run,
        global_batch_size=8,
        max_steps_off_policy=staleness,
        max_steps=STEPS,
        val_every=STEPS,
        rollout_max_concurrency=96,
        progress=False,
    ).metrics
    # Validation runs only before the first rollout and after the last, so it hides no waiting.
    seconds = sum(row["timing_s/step"] - row.get("timing_s/eval", 0) for row in rows[1:])
    print(
        f"staleness {staleness}: {3600 * STEPS / seconds:.0f} steps an hour, held-out success "
        f"{rows[0]['val/success_rate']:.1%} to {rows[-1]['val/success_rate']:.1%}"
    )
    return seconds


if __name__ == "__main__":
    synchronous, asynchronous = (measure(*sys.argv[1:], staleness) for staleness in (0, 3))
    print(f"{synchronous / asynchronous:.2f} times as fast")
