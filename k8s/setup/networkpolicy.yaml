# Ray's token does not cover PyTorch's own ports, so other namespaces are kept out altogether.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: omtseg
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
    # The operator asks the dashboard how each RayJob is doing.
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: kuberay-system
      ports:
        - port: 8265
          protocol: TCP
