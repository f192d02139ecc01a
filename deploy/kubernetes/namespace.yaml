apiVersion: v1
kind: Namespace
metadata:
  name: reconciler
  labels:
    # Hooks run in privileged Pods, and a job's `mounts` are host paths.
    pod-security.kubernetes.io/enforce: privileged
