# One process. For several on a CPU, use: ACCELERATE_USE_CPU=1 torchrun --nproc_per_node 2 -m hf_ladder ...
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
use_cpu: true
num_processes: 1
