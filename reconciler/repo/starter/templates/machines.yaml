# yaml-language-server: $schema=.schemas/simulatednode.json
# Stand-ins for hardware, gpu-0 and gpu-1. Their jobs are real processes on this machine.
# To use this machine's own GPUs, delete this file and put its host name in pools.yaml.
apiVersion: reconciler/v1
kind: SimulatedNode
metadata: {name: gpu}
spec: {count: 2, gpus: 2}
