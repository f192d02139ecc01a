# yaml-language-server: $schema=../../../../schemas/job.json
# One job for each combination. Any whole GPU will do, spot ones too.
apiVersion: reconciler/v1
kind: Job
metadata: {name: sweep}
spec:
  project: vision
  matrix:
    LR: [0.1, 0.01]
    SEED: [1, 2]
  resources: {gpus: 1, cpu: 4, memory: 16Gi}
  tolerations: [spot=true]
  command: |
    echo "training with learning rate $LR and seed $SEED on $RECONCILER_NODE"
    sleep ${RUN_FOR:-1}
