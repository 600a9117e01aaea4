"""A step with the `qwen3-4b` recipe's sizes, shaped like SOP-Bench's customer_service.

WORKLOAD_MODEL=FOLDER python experiments/large_step.py [TASKS]
"""

import sys
from dataclasses import replace

from workload import LIKE_CUSTOMER_SERVICE, print_result, time_steps

from mtrl_jax import load_recipe

if __name__ == "__main__":
    recipe = load_recipe("qwen3-4b")
    work = replace(LIKE_CUSTOMER_SERVICE, tasks=int([*sys.argv, recipe.global_batch_size][1]))
    sizes = ("max_sequence_length", "kv_cache_tokens", "micro_batch_tokens")
    print_result(time_steps(work, steps=2, **{key: getattr(recipe, key) for key in sizes}))
