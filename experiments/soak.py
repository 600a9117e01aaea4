"""Training through an agent that fails one rollout in ten: is each counted, and is memory flat?

python experiments/soak.py RUN OUT    (RUN is a run of `tiny`, for its warm start; Linux only)
"""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx

from mtrl_jax import train

STEPS, ROLLOUTS_PER_STEP = 53, 96


def watch_memory(metrics, megabytes):
    """Resident memory by the number of steps done."""
    while True:
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        lines = metrics.read_text().count("\n") if metrics.exists() else 0
        megabytes.setdefault(lines - 1, pages * os.sysconf("SC_PAGE_SIZE") >> 20)
        time.sleep(0.1)


def soak(tiny_run, out):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url, megabytes = f"http://127.0.0.1:{port}", {}
    threading.Thread(
        target=watch_memory, args=[Path(out, "metrics.jsonl"), megabytes], daemon=True
    ).start()
    with subprocess.Popen(
        [sys.executable, Path(__file__).parent / "faulty_agent.py", str(port)]
    ) as agent:
        try:
            train(
                "tiny",
                out,
                agent=f"{url}/rollout",
                warm_start_from=tiny_run,
                global_batch_size=ROLLOUTS_PER_STEP // 4,
                max_steps=STEPS,
                max_steps_off_policy=3,
                max_eval_tasks=8,
                rollout_max_concurrency=96,
                rollout_timeout=8,
                rollout_max_retries=0,
                progress=False,
            )
            print("agent:  ", httpx.get(f"{url}/played", trust_env=False).json())
        finally:
            agent.kill()
    print("trainer:", json.loads(Path(out, "run.json").read_text())["rollouts"])
    print("MB after step:", {step: size for step, size in megabytes.items() if step % 10 == 0})


if __name__ == "__main__":
    soak(*sys.argv[1:])
