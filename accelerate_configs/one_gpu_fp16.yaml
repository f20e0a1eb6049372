# One card, such as a 16 GB T4 or V100.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
mixed_precision: fp16
