apiVersion: reconciler/v1
kind: Job
metadata:
  name: finished
spec:
  project: team-b
  command: echo done
  resources:
    gpus: 1
