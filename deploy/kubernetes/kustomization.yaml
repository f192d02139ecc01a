apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [namespace.yaml, rbac.yaml, server.yaml]

# Set these two: the image that you built from the Dockerfile, and your cluster repo.
images:
  - {name: gpu-reconciler, newName: registry.example.org/gpu-reconciler, newTag: 0.2.0}
configMapGenerator:
  - name: reconciler-settings
    namespace: reconciler
    literals:
      - REPO=https://git.example.org/cluster-repo.git
      - BRANCH=main
