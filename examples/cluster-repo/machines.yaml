# yaml-language-server: $schema=../../schemas/simulatednode.json
# Stand-ins for hardware, so that the example runs anywhere. The jobs are real processes.
apiVersion: reconciler/v1
kind: SimulatedNode
metadata: {name: train}
spec: {count: 2, gpus: 2, gpuModel: A100, gpuMemory: 80Gi, cpu: 32, memory: 256Gi}
---
apiVersion: reconciler/v1
kind: SimulatedNode
metadata: {name: dev}
spec: {count: 1, gpus: 2, gpuModel: L4, gpuMemory: 24Gi, cpu: 16, memory: 64Gi}
---
apiVersion: reconciler/v1
kind: SimulatedNode
metadata: {name: spot}
spec: {count: 1, gpus: 2, gpuModel: V100, gpuMemory: 32Gi, cpu: 16, memory: 128Gi}
