apiVersion: reconciler/v1
kind: NodePool
metadata:
  name: main
spec:
  nodes:
  - gpu-*
