# The trainer's flags, for multi_node.sh. Ranks that no parallel size takes run data parallelism.
preset: 800m
steps: 10000
save_interval: 500
use_distributed_optimizer: true
