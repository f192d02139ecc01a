apiVersion: v1
items:
- apiVersion: v1
  kind: Node
  metadata:
    creationTimestamp: "2026-12-25T07:14:03Z"
    labels:
      ack.node.gpu.placement: spread
      ack.node.gpu.schedule: cgpu
      aliyun.accelerator/nvidia_count: "2"
      aliyun.accelerator/nvidia_mem: 15360MiB
      aliyun.accelerator/nvidia_name: Tesla-T4
      build: "1.10"
      kubernetes.io/arch: amd64
      kubernetes.io/hostname: cn-beijing.10.0.0.1
    name: cn-beijing.10.0.0.1
    resourceVersion: "202"
    uid: 42b8ba1b-8bbf-4db4-ae16-88bafba4651b
  spec: {}
  status:
    allocatable:
      aliyun.com/gpu-mem: "30"
      cpu: 7910m
      memory: 32Gi
      nvidia.com/gpu: "0"
    capacity:
      aliyun.com/gpu-mem: "30"
      cpu: 7910m
      memory: 32Gi
      nvidia.com/gpu: "0"
    daemonEndpoints:
      kubeletEndpoint:
        Port: 0
    nodeInfo:
      architecture: ""
      bootID: ""
      containerRuntimeVersion: ""
      kernelVersion: ""
      kubeProxyVersion: ""
      kubeletVersion: ""
      machineID: ""
      operatingSystem: ""
      osImage: ""
      systemUUID: ""
- apiVersion: v1
  kind: Node
  metadata:
    creationTimestamp: "2026-12-25T07:14:03Z"
    labels:
      kubernetes.io/arch: amd64
      kubernetes.io/hostname: control
      node-role.kubernetes.io/control-plane: ""
    name: control
    resourceVersion: "198"
    uid: 82fea10f-28a3-4243-8f7e-8f88bf96ca84
  spec:
    taints:
    - effect: NoSchedule
      key: node-role.kubernetes.io/control-plane
  status:
    allocatable:
      cpu: "4"
      memory: 16Gi
    capacity:
      cpu: "4"
      memory: 16Gi
    daemonEndpoints:
      kubeletEndpoint:
        Port: 0
    nodeInfo:
      architecture: ""
      bootID: ""
      containerRuntimeVersion: ""
      kernelVersion: ""
      kubeProxyVersion: ""
      kubeletVersion: ""
      machineID: ""
      operatingSystem: ""
      osImage: ""
      systemUUID: ""
- apiVersion: v1
  kind: Node
  metadata:
    creationTimestamp: "2026-12-25T07:14:03Z"
    labels:
      env: pytorch
      kubernetes.io/arch: amd64
      kubernetes.io/hostname: gpu-0
      nvidia.com/gpu.count: "8"
      nvidia.com/gpu.memory: "81920"
      nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB
      rack: "007"
    name: gpu-0
    resourceVersion: "199"
    uid: 48cb40d8-3703-47b3-8fcc-179fa8dc8e3e
  spec:
    taints:
    - effect: NoSchedule
      key: spot
      value: "true"
  status:
    allocatable:
      cpu: "96"
      memory: 791009284Ki
      nvidia.com/gpu: "8"
    capacity:
      cpu: "96"
      memory: 791009284Ki
      nvidia.com/gpu: "8"
    daemonEndpoints:
      kubeletEndpoint:
        Port: 0
    nodeInfo:
      architecture: ""
      bootID: ""
      containerRuntimeVersion: ""
      kernelVersion: ""
      kubeProxyVersion: ""
      kubeletVersion: ""
      machineID: ""
      operatingSystem: ""
      osImage: ""
      systemUUID: ""
- apiVersion: v1
  kind: Node
  metadata:
    creationTimestamp: "2026-12-25T07:14:03Z"
    labels:
      env: pytorch
      kubernetes.io/arch: amd64
      kubernetes.io/hostname: gpu-1
      nvidia.com/gpu.count: "8"
      nvidia.com/gpu.memory: "81920"
      nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB
      rack: "007"
    name: gpu-1
    resourceVersion: "200"
    uid: b0f1ce1c-2e61-4cd8-ad61-ce35710c5ca2
  spec:
    taints:
    - effect: NoSchedule
      key: spot
      value: "true"
    unschedulable: true
  status:
    allocatable:
      cpu: "96"
      memory: 791009284Ki
      nvidia.com/gpu: "8"
    capacity:
      cpu: "96"
      memory: 791009284Ki
      nvidia.com/gpu: "8"
    daemonEndpoints:
      kubeletEndpoint:
        Port: 0
    nodeInfo:
      architecture: ""
      bootID: ""
      containerRuntimeVersion: ""
      kernelVersion: ""
      kubeProxyVersion: ""
      kubeletVersion: ""
      machineID: ""
      operatingSystem: ""
      osImage: ""
      systemUUID: ""
- apiVersion: v1
  kind: Node
  metadata:
    creationTimestamp: "2026-12-25T07:14:03Z"
    labels:
      env: pytorch
      kubernetes.io/arch: amd64
      kubernetes.io/hostname: gpu-2
      nvidia.com/gpu.count: "8"
      nvidia.com/gpu.memory: "81920"
      nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB
      rack: "no"
      topology.kubernetes.io/zone: a
    name: gpu-2
    resourceVersion: "201"
    uid: 59a33f82-605d-4171-a78a-53c51ac68f26
  spec:
    taints:
    - effect: NoSchedule
      key: spot
      value: "true"
    - effect: NoExecute
      key: broken
  status:
    allocatable:
      cpu: "96"
      memory: 791009284Ki
      nvidia.com/gpu: "8"
    capacity:
      cpu: "96"
      memory: 791009284Ki
      nvidia.com/gpu: "8"
    daemonEndpoints:
      kubeletEndpoint:
        Port: 0
    nodeInfo:
      architecture: ""
      bootID: ""
      containerRuntimeVersion: ""
      kernelVersion: ""
      kubeProxyVersion: ""
      kubeletVersion: ""
      machineID: ""
      operatingSystem: ""
      osImage: ""
      systemUUID: ""
kind: List
metadata:
  resourceVersion: ""
