"""Times our side on this machine's accelerator, with random weights and no network.

python experiments/gpu.py [SHAPE ...]

For each shape of random_model.py it times workload W, and a step like customer_service.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from workload import LIKE_CUSTOMER_SERVICE, WORDS, W, in_own_process, print_result, time_steps

WORKLOADS = {"W": (W, 4), "like customer_service": (LIKE_CUSTOMER_SERVICE, 2)}
CACHE_TOKENS = 32_768


def write_model(shape, out):
    """Its tokenizer knows only the workloads' words. The output layer keeps its full size."""
    from random_model import CONFIGS, write_model

    from mtrl_jax.model import runtime
    from mtrl_jax.training.scratch import create_model

    runtime.prepare()
    roles = "system", "user", "assistant", "tool"
    texts = [[{"role": role, "content": f"{word} {word}"} for role in roles] for word in WORDS]
    create_model(tokenizer := out.with_name("tokenizer"), [(own, []) for own in texts], 0)
    write_model(CONFIGS[shape], tokenizer, out)
    print(json.dumps(runtime.hardware()))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--write", shape, out]:
            write_model(shape, Path(out))
        case ["--time", name]:
            keys = {"max_sequence_length": 8192, "kv_cache_tokens": CACHE_TOKENS}
            print_result(time_steps(*WORKLOADS[name], rollout_timeout=3600, **keys))
        case shapes:
            os.environ["HF_HUB_OFFLINE"] = "1"
            for shape in shapes or ["smollm2", "qwen3-4b"]:
                with tempfile.TemporaryDirectory() as folder:
                    hardware = in_own_process("--write", shape, model := f"{folder}/model")
                    for name in WORKLOADS:
                        timed = in_own_process("--time", name, WORKLOAD_MODEL=model)
                        about = {"hardware": hardware, "model": shape, "workload": name}
                        print(json.dumps(about | timed), flush=True)
