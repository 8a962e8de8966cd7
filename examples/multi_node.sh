#!/bin/sh
# Train on several machines. Run this on each of them, with its own NODE_RANK from 0:
#
#   NODES=2 NODE_RANK=0 MASTER_ADDR=node0 examples/multi_node.sh --data /shared/corpus --out /shared/run
#
# MASTER_ADDR is node 0. Every node must reach the data and --out under the same paths. Flags override multi_node.yaml.
# On a machine with several network interfaces, name the right one in NCCL_SOCKET_IFNAME, or GLOO_SOCKET_IFNAME on CPUs.
set -eu

exec "${PYTHON:-python}" -m torch.distributed.run \
    --nnodes "${NODES:?is the number of machines}" \
    --node-rank "${NODE_RANK:?is the number of this machine, from 0}" \
    --master-addr "${MASTER_ADDR:?is the address of node 0}" \
    --master-port "${MASTER_PORT:-29500}" \
    --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    -m megatron_gdp.training --config "$(dirname "$0")/multi_node.yaml" "$@"
