# The whole model on each GPU: for pruning and for distillation. --num_processes sets another count of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 1
num_processes: 2
