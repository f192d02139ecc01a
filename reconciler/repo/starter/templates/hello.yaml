# yaml-language-server: $schema=../../.schemas/job.json
apiVersion: reconciler/v1
kind: Job
metadata: {name: hello}
spec:
  project: research
  resources: {gpus: 1}
  constraints: [tier=standard]
  command: echo "hello from $RECONCILER_NODE, with the GPU $CUDA_VISIBLE_DEVICES"
  run: 1  # a finished job stays finished; raise this to run it again
