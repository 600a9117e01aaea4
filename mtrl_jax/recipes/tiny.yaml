# A million parameters from scratch, offline: for tests and ablations.
model_name_or_path: scratch
env: refund
lora_rank: 0

warm_start_demonstrations: 3072
warm_start_batch_size: 8
warm_start_learning_rate: 1.5e-3

global_batch_size: 16  # with 8, a noisy update now and then breaks the copying of ids
group_size: 4
learning_rate: 1.0e-4
max_steps: 25
max_epochs: 100
val_every: 5
max_steps_off_policy: 0
sampling_max_tokens: 48
max_turns: 8
