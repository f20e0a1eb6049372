# Shards the optimizer state, gradients and weights. Give the number of cards with --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2
mixed_precision: "no" # the trainer chooses
deepspeed_config:
  zero_stage: 3
  offload_optimizer_device: none
  zero3_init_flag: false
