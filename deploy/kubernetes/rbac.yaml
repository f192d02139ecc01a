# All that reconciler may do. Its tests run with these roles and no others.
apiVersion: v1
kind: ServiceAccount
metadata: {name: reconciler, namespace: reconciler}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: reconciler}
rules:
  # Labels, taints and our cordon.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  # Other Pods use a node's resources, and a drain evicts them.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  # Whether ours is being deleted, and whether the one that has claimed a Node still exists.
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  # GPUs that other Pods have claimed through dynamic resource allocation.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [list, watch]}
  # Which nodes can reach the volume that has a working folder.
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list]}
  # To find NVIDIA's, without which a Pod may see no GPU.
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: reconciler}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: reconciler}
subjects: [{kind: ServiceAccount, name: reconciler, namespace: reconciler}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: reconciler, namespace: reconciler}
rules:
  # Jobs and hooks.
  - {apiGroups: [""], resources: [pods], verbs: [get, create, patch, delete]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  # `exec`, `cp` and `port-forward`.
  - {apiGroups: [""], resources: [pods/exec, pods/portforward], verbs: [get, create]}
  # Working folders, with the Cluster's `folderClaims`.
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [list, watch, create, delete]}
  # So that a job whose Pod would be refused displaces nothing.
  - {apiGroups: [""], resources: [limitranges], verbs: [list]}
  # The names by which a gang's replicas find each other.
  - {apiGroups: [""], resources: [services], verbs: [create]}
  # The state, the times at which secrets were set, and the folders that `run` sends.
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, create, patch, delete]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [reconciler-state], verbs: [update]}
  # The server's tokens and certificate. Kubernetes can't limit `create` to one name.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [reconciler-access], verbs: [get, update]}
  # Projects' secrets, to mask them in output. Whoever may create Pods can read them through one anyway.
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
  # Leader election.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [reconciler], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: reconciler, namespace: reconciler}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: reconciler}
subjects: [{kind: ServiceAccount, name: reconciler, namespace: reconciler}]
