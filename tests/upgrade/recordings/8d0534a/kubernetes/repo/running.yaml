apiVersion: reconciler/v1
kind: Job
metadata:
  name: running
spec:
  project: team-a
  command: echo started; exec sleep 600
  resources:
    gpus: 1
  image: job
