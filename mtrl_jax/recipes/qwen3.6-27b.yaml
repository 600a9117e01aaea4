# Qwen3.6-27B on four 80 GB GPUs. The sizes come from a compile at its shape: this recipe has
# not been run on a GPU, nor on the real weights.
model_name_or_path: Qwen/Qwen3.6-27B
env: moderation
parallelism: sharded
max_sequence_length: 16384
kv_cache_tokens: 131072  # with 256 recurrent states
micro_batch_tokens: 2048

global_batch_size: 32
group_size: 8
sampling_max_tokens: 2048  # room for reasoning
max_epochs: 10
