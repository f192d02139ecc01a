apiVersion: reconciler/v1
kind: Cluster
metadata: {name: lab}
spec:
  backend: local
  labels: {region: eu}
  jobDefaults: {constraints: [region=eu], tolerations: [spot=true]}
  timeZone: Europe/Berlin
  fairShare: {maxWorkLost: 0.5, patience: 12h, halfLife: 7d}
  policyLabels: {schedule: example.org/schedule, placement: example.org/placement}
  kubernetes:
    resources: ack
    hookImage: example.org/busybox
    folderClaims: {size: 50Gi, storageClassName: fast}
    dcgmExporter: {namespace: monitoring, selector: app.kubernetes.io/name=dcgm-exporter, port: 9401}
    runtimeClassName: nvidia
    imagePullSecrets: [registry]
    serviceAccountName: trainer
    extraResources: {rdma/hca: 1}
---
apiVersion: reconciler/v1
kind: LabelSchema
metadata: {name: hardware}
spec:
  unknownKeys: error
  keyPattern: "^[a-z0-9./-]+$"
  keys:
    region: {description: site, required: true, schema: {anyOf: [{enum: [eu, us]}, {pattern: ^x}]}}
    units: {type: integer, schema: {minimum: 1, multipleOf: 2}}
    speed: {type: quantity, unit: gbps}
    env: {type: version, source: agent}
    legacy: {deprecated: use region}
---
apiVersion: reconciler/v1
kind: GpuPolicy
metadata: {name: isolated}
spec:
  schedule: core_mem
  placement: spread
  computePolicy: 5
  hooks: {setup: [install], reset: [uninstall], verify: [nvidia-smi], timeout: 10m}
---
apiVersion: reconciler/v1
kind: GpuPolicy
metadata: {name: sliced}
spec: {schedule: mig, migProfiles: [3g.40gb, 2g.20gb, 1g.10gb]}
---
apiVersion: reconciler/v1
kind: NodePool
metadata: {name: base}
spec: {selector: gpu-count=1, gpuPolicy: sliced, labels: {units: 2}, quotaGroup: small}
---
apiVersion: reconciler/v1
kind: NodePool
metadata: {name: spot}
spec:
  nodes: ["gpu-*"]
  extends: base
  labels: {speed: 10gbps}
  taints: ["spot=true:NoSchedule", {key: slow, effect: PreferNoSchedule}]
  gpuPolicy: isolated
  lostAfter: never
  maintenance: {id: driver-580, run: [upgrade, "580"]}
  healthChecks: [{name: gpus, run: [nvidia-smi], interval: 2m, timeout: 30s}]
  rollout:
    maxUnavailable: 25%
    drainTimeout: 1h
    onTimeout: evict
    ignoreProcesses: [Xorg]
    window: {cron: "0 22 * * 6", duration: 6h}
  kubernetes:
    runtimeClassName: ""
    imagePullSecrets: mirror
    serviceAccountName: spot
    extraResources: {vpc.amazonaws.com/efa: 32, hugepages-2Mi: 5Gi}
---
apiVersion: reconciler/v1
kind: Node
metadata: {name: gpu-1}
spec: {labels: {units: 4}, taints: [], disabledGpus: [0], state: cordoned}
---
apiVersion: reconciler/v1
kind: Project
metadata: {name: research}
spec: {limit: {default: 4}, maxPriority: 100}
---
apiVersion: reconciler/v1
kind: Project
metadata: {name: team}
spec: {quota: {default: 2, small: 0.5}, weight: 1, limit: 8, parent: research, minRuntime: 1m, idleTimeout: 3d, notify: chat, runAs: team}
---
apiVersion: reconciler/v1
kind: Project
metadata: {name: visitors}
spec:
  paths: [visitors/]
  members: [ana, j.doe@example.org]
  allowedMounts: [{source: /mnt/data, readOnly: true}, {claim: scratch}]
---
apiVersion: reconciler/v1
kind: Reservation
metadata: {name: deadline}
spec: {project: team, gpus: 2, start: 2027-01-04 09:00, end: "2027-01-08T17:00Z", constraints: [region=eu]}
---
apiVersion: reconciler/v1
kind: Job
metadata: {name: train, uid: 7c9e6679}
spec:
  project: team
  command: [python, train.py]
  env: {EPOCHS: 3}
  secrets: {TOKEN: hub}
  notify: [mail, {secret: chat, events: [failure, displacement]}]
  image: example.org/train:1
  mounts: [{source: /mnt/data, target: /data, readOnly: true}, {claim: checkpoints, target: /out}]
  workdir: /data
  ports: [http]
  resources: {gpus: 1, gpuMemory: 46%, gpuCompute: 30%, cpu: 4, memory: 16Gi}
  replicas: 2
  sameLabel: units
  matrix: {LR: [0.1, 0.01]}
  maxParallel: 1
  constraints: ["region in (eu,us)", speed gt 1gbps]
  matchLabels: {env: 2.1}
  toleratedTaints: [preemptible]
  requiredLabels: [region=eu]
  tolerations: [{key: slow, operator: Exists}]
  priority: 1
  preemptible: false
  after: [from-git]
  cron: "0 2 * * *"
  restart: on-failure
  maxRetries: 1
  timeout: 1h
  checkpointEvery: 30m
  gracePeriod: 30s
  suspend: false
  run: 2
---
apiVersion: reconciler/v1
kind: Job
metadata: {name: from-git}
spec: {project: team, command: make, source: {repo: "https://example.org/code.git", ref: main}}
---
apiVersion: reconciler/v1
kind: Job
metadata: {name: report}
spec: {project: team, command: make, after: [{job: team/train, when: ended}]}
---
apiVersion: reconciler/v1
kind: SimulatedNode
metadata: {name: gpu}
spec:
  count: 2
  gpus: 2
  gpuModel: A100
  gpuMemory: 80Gi
  cpu: 96
  memory: 1Ti
  labels: {env: 2.1}
  gpuLinks: [{gpus: [0, 1], bandwidth: 600}]
  load: [{jobs: notebook-*, utilisation: 0%, gpuMemory: 2Gi}, {utilisation: 92.5%}]
---
apiVersion: reconciler/v1
kind: SimulatedNode
metadata: {name: small}
spec: {gpus: 1}
