# yaml-language-server: $schema=../../../../schemas/job.json
# A gang: both replicas start together, on one InfiniBand switch.
apiVersion: reconciler/v1
kind: Job
metadata: {name: pretrain}
spec:
  project: language
  replicas: 2
  sameLabel: fabric
  resources: {gpus: 1, cpu: 8, memory: 64Gi}
  constraints: [gpu-type=a100, network-speed >= 100gbps]
  command: |
    echo "rank $NODE_RANK of $NNODES on $RECONCILER_NODE, meeting at $MASTER_ADDR:$MASTER_PORT"
    sleep ${RUN_FOR:-1}
    echo "rank $NODE_RANK is done with $CUDA_VISIBLE_DEVICES"
