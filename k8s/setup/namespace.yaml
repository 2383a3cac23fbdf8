apiVersion: v1
kind: Namespace
metadata:
  name: omtseg
  labels:
    pod-security.kubernetes.io/enforce: restricted
