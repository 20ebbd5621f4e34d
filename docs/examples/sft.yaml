# For TRL's own `sft` script. Nothing here is epweave's.
model_name_or_path: ibm-granite/granite-3.1-1b-a400m-instruct
dataset_name: docs/examples/capitals
output_dir: pirate

load_in_4bit: true
use_peft: true
lora_r: 4
lora_dropout: 0.0
lora_target_modules: [q_proj, v_proj]
lora_target_parameters: [experts.gate_up_proj, experts.down_proj]

max_steps: 3
per_device_train_batch_size: 1
learning_rate: 1.0e-3
lr_scheduler_type: constant
gradient_checkpointing: false
logging_steps: 1

# On GPUs, set `dtype: bfloat16` in place of these.
use_cpu: true
bf16: false
dtype: float32
