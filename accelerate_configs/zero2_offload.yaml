# Keeps the optimizer state in host memory, which helps on one card too.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 1
mixed_precision: "no" # the trainer chooses
deepspeed_config:
  zero_stage: 2
  offload_optimizer_device: cpu
  zero3_init_flag: false
