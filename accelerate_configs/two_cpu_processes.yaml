# For trying several processes without a GPU. Where there is one, give the script --use_cpu.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU # with MULTI_CPU the launcher starts one process, unless MPI is set up
num_processes: 2
mixed_precision: "no"
