# yaml-language-server: $schema=../../schemas/reconciler.json
# Whole GPUs, for training.
apiVersion: reconciler/v1
kind: NodePool
metadata: {name: exclusive}
spec:
  nodes: ["train-*"]
  labels: {gpu-type: a100, fabric: ib-1, network-speed: 200gbps}
---
# Parts of a GPU, for small jobs.
apiVersion: reconciler/v1
kind: NodePool
metadata: {name: shared}
spec:
  nodes: ["dev-*"]
  labels: {gpu-type: l4, network-speed: 25gbps}
  gpuPolicy: shared
---
apiVersion: reconciler/v1
kind: GpuPolicy
metadata: {name: shared}
spec: {schedule: share, placement: binpack}
---
# Borrowed machines. Only jobs that tolerate the taint run here.
apiVersion: reconciler/v1
kind: NodePool
metadata: {name: spot}
spec:
  nodes: ["spot-*"]
  labels: {gpu-type: v100, network-speed: 10gbps, spot: true}
  taints: ["spot=true:NoSchedule"]
