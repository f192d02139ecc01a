# yaml-language-server: $schema=.schemas/reconciler.json
# A node gets jobs once it is in a pool.
apiVersion: reconciler/v1
kind: NodePool
metadata: {name: main}
spec:
  nodes: ["gpu-*"]  # names or globs
  labels: {tier: standard}
