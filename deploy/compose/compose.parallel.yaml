# One model on four machines with a GPU each. Run this on each, with its own NODE_RANK:
#   MODEL=nvidia/GLM-5.3-Flash-NVFP4 DFLASH_MODEL=incoai/GLM-5.3-Flash-DFlash2 \
#     MASTER_ADDR=... NODE_RANK=0 docker compose \
#     -f compose.yaml -f compose.adaptive.yaml -f compose.parallel.yaml up --build
# The ranks do not authenticate each other, so MASTER_ADDR must be on a private network.
services:
  outrider:
    image: outrider:0.1.0-gpu
    build:
      args: { EXTRAS: gpu }
    command:
      - ${MODEL:?name the target, as a hub id or a path under /models}
      - --tensor-parallel-size=${TP:-4}
      - --nnodes=${NNODES:-4}
      - --node-rank=${NODE_RANK:?number this machine, from 0}
      - --master-addr=${MASTER_ADDR:?give the private address of machine 0}
      - --master-port=${MASTER_PORT:-29501}
      - --host=${BIND_ADDRESS:-127.0.0.1}
      - --port=${PORT:-8000}
    # NCCL chooses its own ports, so none can be published ahead.
    network_mode: host
    ports: !reset []
    healthcheck: # only machine 0 serves HTTP
      test:
        - CMD-SHELL
        - >-
          [ ${NODE_RANK:-0} != 0 ] ||
          curl --fail --silent http://${BIND_ADDRESS:-127.0.0.1}:${PORT:-8000}/health
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]
    shm_size: 1g # for NCCL, between the GPUs of one machine
    # For RoCE or InfiniBand. Without such a card, remove both, and NCCL uses TCP.
    devices: [/dev/infiniband]
    ulimits: { memlock: -1 }
