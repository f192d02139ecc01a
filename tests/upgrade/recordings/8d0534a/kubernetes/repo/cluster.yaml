apiVersion: reconciler/v1
kind: Cluster
metadata:
  name: lab
spec: {}
