# Granite 4.0 350M learns a refund procedure from reward alone, on two CPU cores.
# The settings are general: for a task of your own, change `env` and `max_steps`.
model_name_or_path: ibm-granite/granite-4.0-350m
env: refund
max_steps: 12

lora_rank: 16
lora_alpha: 32
global_batch_size: 8
group_size: 8
advantage_method: max_likelihood
learning_rate: 5.0e-5
adam_beta1: 0.5
max_update_kl: 0.01
max_epochs: 100
max_steps_off_policy: 0
sampling_max_tokens: 64
max_turns: 6
max_sequence_length: 4096
micro_batch_tokens: 512
