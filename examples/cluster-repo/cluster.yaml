# yaml-language-server: $schema=../../schemas/cluster.json
apiVersion: reconciler/v1
kind: Cluster
metadata: {name: example-lab}
spec:
  backend: local
  labels: {site: lab-1}
  fairShare: {halfLife: 7d}
