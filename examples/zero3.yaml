# An Accelerate file for DeepSpeed, which `zeroshard launch --config` reads without DeepSpeed.
distributed_type: DEEPSPEED
num_processes: 2
mixed_precision: 'no'  # gives way to the script's argument
deepspeed_config:
  zero_stage: 3
  gradient_accumulation_steps: 1
