# Qwen3-4B on one 80 GB GPU. The sizes come from a compile for an H100: the shape has run on
# one with a smaller cache and random weights, but this recipe has not.
model_name_or_path: Qwen/Qwen3-4B-Instruct-2507
env: moderation
max_sequence_length: 16384
kv_cache_tokens: 131072  # 19 GB, beside 8 GB of weights
micro_batch_tokens: 4096

global_batch_size: 32
group_size: 8
sampling_max_tokens: 1024
max_epochs: 10
