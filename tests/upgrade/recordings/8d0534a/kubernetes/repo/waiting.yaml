apiVersion: reconciler/v1
kind: Job
metadata:
  name: waiting
spec:
  project: team-a
  command: echo "$KEY"
  resources:
    gpus: 2
  secrets:
    KEY: key
  image: job
