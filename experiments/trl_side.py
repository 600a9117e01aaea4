"""Steps of TRL's GRPOTrainer, timed as ours are. Needs the `bench` extra."""

import statistics
import tempfile
import time
from unittest.mock import patch

# TRL was fastest with glibc keeping freed memory, which mtrl_jax arranges for itself.
TRL_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**34)}


def time_grpo(model, tokenizer, rows, tools, reward, parse, rollouts, micro_batch=0, **settings):
    """`parse` gives the message that a reply's ids stand for. `settings` are GRPOConfig's."""
    import torch
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    on_gpu, starts, generated_at = torch.cuda.is_available(), [], []
    micro_batch = micro_batch or (rollouts if on_gpu else 2)

    def now():
        if on_gpu:
            torch.cuda.synchronize()
        return time.monotonic()

    class Timed(GRPOTrainer):
        def _generate(self, prompts):
            starts.append(now())
            generated = super()._generate(prompts)
            generated_at.append(now())
            return generated

    tokenizer.response_template = {"replaced": "by parse"}
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            use_cpu=not on_gpu,
            bf16=model.dtype == torch.bfloat16,
            gradient_checkpointing=False,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=rollouts // micro_batch,
            max_steps=4 if on_gpu else 1,
            save_strategy="no",
            report_to="none",
            **settings,
        )
        dataset = Dataset.from_list(rows)
        trainer = Timed(model, reward, config, dataset, processing_class=tokenizer, tools=tools)
        with patch("trl.trainer.grpo_trainer.parse_response", lambda _, ids, **__: parse(ids)):
            trainer.train()
        ends = [*starts[1:], now()]

    def median_between(earlier, later):
        spans = [end - start for start, end in zip(earlier, later, strict=True)]
        return statistics.median(spans[1:] or spans)

    return {
        "rollout_s": median_between(starts, generated_at),
        "update_s": median_between(generated_at, ends),
    } | ({"device_peak_gb": torch.cuda.max_memory_allocated() / 1e9} if on_gpu else {})
