apiVersion: reconciler/v1
kind: Project
metadata:
  name: team-a
spec:
  quota: 2
---
apiVersion: reconciler/v1
kind: Project
metadata:
  name: team-b
spec:
  quota: 2
