# Granite 4.0 350M learns a refund procedure from reward alone, on two CPU cores.
# The settings are general: for a task of your own, change `env` and `max_steps`.
model_name_or_path: ibm-granite/granite-4.0-350m
env: refund
max_steps: 14

lora_rank: 16
lora_alpha: 32
global_batch_size: 8
group_size: 16  # finds rare answers, and equal rollouts are computed once
advantage_method: best_of_group
exploration_coef: 2  # keeps trying other answers where a group finds no good one
learning_rate: 5.0e-5  # until the task is nearly solved, max_update_kl sets the step
adam_beta1: 0.5  # a run this short cannot wait for old momentum to fade
max_epochs: 100
max_steps_off_policy: 0
rollout_max_concurrency: 128
sampling_max_tokens: 64
max_turns: 6
max_sequence_length: 4096
micro_batch_tokens: 512
val_every: 50
max_eval_tasks: 48
