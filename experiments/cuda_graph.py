"""The baseline for decoding on a GPU: transformers with PEFT, its step replayed as a CUDA graph.

It decodes W's 16 rollouts at their mean context, with random weights and no scheduler.
"""

import time

from workload import LORA_RANK, W

STEPS = 64


def decoding_ms(config):
    """Milliseconds a token. Without a GPU the step runs as it is, which only rehearses this."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM, StaticCache

    on_gpu, config = torch.cuda.is_available(), AutoConfig.for_model(**config)
    context, room = (W.prompt_tokens + W.episode_tokens - STEPS) // 2, STEPS + 8
    with torch.device("cuda" if on_gpu else "cpu"), torch.no_grad():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        adapter = LoraConfig(r=LORA_RANK, target_modules="all-linear")
        model = get_peft_model(model, adapter, autocast_adapter_dtype=False).eval()
        cache = StaticCache(config=config, max_cache_len=context + room)
        prompts = torch.randint(config.vocab_size, (W.rollouts, context))
        model(input_ids=prompts, past_key_values=cache, logits_to_keep=1)
        tokens, position = prompts[:, -1:].clone(), torch.tensor([[context]])
        key_positions = torch.arange(context + room).expand(W.rollouts, 1, 1, -1)

        def step():
            inputs = {"position_ids": position, "attention_mask": key_positions <= position}
            logits = model(input_ids=tokens, past_key_values=cache, **inputs).logits[:, -1]
            # multinomial would wait for the host, which a graph cannot.
            races = logits.float().softmax(-1) / torch.empty(logits.shape).exponential_()
            tokens.copy_(races.argmax(-1, keepdim=True))
            position.add_(1)

        replay = captured(step) if on_gpu else step
        started = time.perf_counter()
        for _ in range(STEPS):
            replay()
        tokens.cpu()  # waits for the device
        return (time.perf_counter() - started) / STEPS * 1e3


def captured(step):
    import torch

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # capturing needs a warm-up on another stream
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    graph.replay()
    torch.cuda.synchronize()
    return graph.replay
