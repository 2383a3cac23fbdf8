# One job on a RayCluster that is already running, and whose image has omtseg. It needs nothing else from k8s/.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: omtseg # the cluster's
resources:
  - rayjob.yaml
