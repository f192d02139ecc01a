# yaml-language-server: $schema=../../../../schemas/job.json
apiVersion: reconciler/v1
kind: Job
metadata: {name: preview}
spec:
  project: vision
  resources: {gpuMemory: 50%, cpu: 2, memory: 8Gi}
  command: echo "rendering previews on half of $CUDA_VISIBLE_DEVICES on $RECONCILER_NODE"; sleep ${RUN_FOR:-0}
