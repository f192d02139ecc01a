apiVersion: reconciler/v1
kind: Cluster
metadata: {name: lab}
spec: {}
---
apiVersion: reconciler/v1
kind: SimulatedNode
metadata: {name: gpu}
spec: {count: 2, gpus: 2}
---
apiVersion: reconciler/v1
kind: NodePool
metadata: {name: main}
spec: {nodes: ["gpu-*"]}
---
apiVersion: reconciler/v1
kind: Project
metadata: {name: team}
spec: {quota: 4}
---
apiVersion: reconciler/v1
kind: Job
metadata: {name: finished}
spec: {project: team, command: "true"}
---
apiVersion: reconciler/v1
kind: Job
metadata: {name: running}
spec: {project: team, command: [sleep, 600], resources: {gpus: 1}}
---
apiVersion: reconciler/v1
kind: Job
metadata: {name: held}
spec: {project: team, command: [sleep, 600], resources: {gpus: 2}, replicas: 2}
---
apiVersion: reconciler/v1
kind: Job
metadata: {name: pending}
spec: {project: team, command: [sleep, 600], resources: {gpus: 2}, replicas: 2}
