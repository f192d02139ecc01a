# yaml-language-server: $schema=../../../../schemas/job.json
apiVersion: reconciler/v1
kind: Job
metadata: {name: finetune}
spec:
  project: language
  resources: {gpus: 2, cpu: 8, memory: 64Gi}
  constraints: [gpu-mem-gb gt 40]
  env: {EPOCHS: 3}
  command: |
    echo "fine-tuning for $EPOCHS epochs on $RECONCILER_NODE with $CUDA_VISIBLE_DEVICES"
    sleep ${RUN_FOR:-1}
---
apiVersion: reconciler/v1
kind: Job
metadata: {name: evaluate}
spec:
  project: language
  resources: {gpuMemory: 8Gi, cpu: 2, memory: 8Gi}
  command: echo "evaluating in 8Gi of $CUDA_VISIBLE_DEVICES on $RECONCILER_NODE"; sleep ${RUN_FOR:-0}
