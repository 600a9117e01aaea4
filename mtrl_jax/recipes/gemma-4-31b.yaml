# Gemma 4 31B on four 80 GB GPUs. The sizes come from a compile at its shape: this recipe has
# not been run on a GPU, nor on the real weights.
model_name_or_path: google/gemma-4-31B-it
env: moderation
parallelism: sharded
max_sequence_length: 8192
kv_cache_tokens: 65536
micro_batch_tokens: 2048

global_batch_size: 32
group_size: 8
sampling_max_tokens: 2048  # room for reasoning
max_epochs: 10
