# A standing cluster for `ray job submit`. Each RayJob starts its own copy of it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: omtseg
resources:
  - raycluster.yaml
images:
  - name: omtseg
    newName: registry.example.com/omtseg
    newTag: 0.2.0
# For a shared volume at /data in place of S3, here and in every job:
# components: [../volume]
