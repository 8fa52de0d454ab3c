#!/bin/sh
# Run one node of a training job. The arguments go to scripts/train.py.
set -eu
exec python -m torch.distributed.run \
    --nnodes "$NODES" --node-rank "$NODE_RANK" --nproc-per-node "$RANKS_PER_NODE" \
    --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" \
    "$(dirname "$0")/../scripts/train.py" "$@"
