# Launch on every machine, with its own --machine_rank and the first one's --main_process_ip.
# num_processes counts the cards of all machines. They need a shared output_dir, or --save_on_each_node.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no" # the trainer chooses
