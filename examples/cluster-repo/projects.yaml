# yaml-language-server: $schema=../../schemas/project.json
# Each team is guaranteed 3 of the 8 GPUs, and borrows what is idle.
apiVersion: reconciler/v1
kind: Project
metadata: {name: vision}
spec:
  quota: 3
  paths: [jobs/vision/]
  members: [ana, ben]
  idleTimeout: 2m  # hours would be usual
---
apiVersion: reconciler/v1
kind: Project
metadata: {name: language}
spec:
  quota: 3
  paths: [jobs/language/]
  members: [ben, chen]
