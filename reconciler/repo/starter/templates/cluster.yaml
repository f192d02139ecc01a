# yaml-language-server: $schema=.schemas/cluster.json
apiVersion: reconciler/v1
kind: Cluster
metadata: {name: "@NAME@"}  # stored state belongs to this name, so keep it
spec:
  backend: local  # `apply` refuses to run this repo anywhere else
  fairShare: {halfLife: 7d}  # a project that has had many spare GPUs lately gets fewer
