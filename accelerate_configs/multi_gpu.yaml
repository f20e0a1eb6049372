# Several cards in one machine. Give their number with --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
mixed_precision: "no" # the trainer chooses
