"""The back end whose nodes are a Kubernetes cluster's Nodes, and whose jobs are Pods."""
