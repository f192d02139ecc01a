# yaml-language-server: $schema=../../schemas/simulatednode.json
# Stand-ins for hardware, so that the example runs anywhere. The jobs are real processes.
# `load` is what they seem to do on the GPUs. The first entry that matches a job's name counts.
apiVersion: reconciler/v1
kind: SimulatedNode
metadata: {name: train}
spec:
  count: 2
  gpus: 2
  gpuModel: A100
  gpuMemory: 80Gi
  cpu: 32
  memory: 256Gi
  load:
    - {jobs: sweep*, utilisation: 55%, gpuMemory: 14Gi}
    - {utilisation: 95%, gpuMemory: 68Gi}
---
apiVersion: reconciler/v1
kind: SimulatedNode
metadata: {name: dev}
spec:
  count: 1
  gpus: 2
  gpuModel: L4
  gpuMemory: 24Gi
  cpu: 16
  memory: 64Gi
  load:
    - {jobs: preview, utilisation: 0%, gpuMemory: 3Gi}
    - {utilisation: 30%, gpuMemory: 6Gi}
---
apiVersion: reconciler/v1
kind: SimulatedNode
metadata: {name: spot}
spec:
  count: 1
  gpus: 2
  gpuModel: V100
  gpuMemory: 32Gi
  cpu: 16
  memory: 128Gi
  load:
    - {utilisation: 75%, gpuMemory: 14Gi}
