# What every cluster and job needs. Apply it once.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: omtseg
resources:
  - namespace.yaml
  - serviceaccount.yaml
  - networkpolicy.yaml
