# SmolLM2-135M-Instruct, which knows no tools, learns a refund procedure: a warm start, then RL.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
env: refund
lora_rank: 16
lora_alpha: 32

# The refund task's demonstrator skips the customer check two times in three.
warm_start_demonstrations: 280
warm_start_batch_size: 4
warm_start_learning_rate: 1.0e-3

global_batch_size: 8
group_size: 4
task_order: shuffled
learning_rate: 5.0e-5
max_update_kl: 0
max_steps: 8
max_epochs: 100
val_every: 8
max_steps_off_policy: 0
sampling_max_tokens: 128
max_turns: 12
