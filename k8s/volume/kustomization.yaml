# Mounts the ReadWriteMany claim omtseg-data at /data in every Ray pod. k8s/cluster/kustomization.yaml turns it on.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  # With an fsGroup, Kubernetes may change the group and the permissions of every file on the volume.
  - target: { kind: RayCluster }
    patch: |
      - op: remove
        path: /spec/headGroupSpec/template/spec/securityContext/fsGroup
      - op: add
        path: /spec/headGroupSpec/template/spec/volumes
        value: [{ name: data, persistentVolumeClaim: { claimName: omtseg-data } }]
      - op: add
        path: /spec/headGroupSpec/template/spec/containers/0/volumeMounts
        value: [{ name: data, mountPath: /data }]
replacements:
  - source: { kind: RayCluster, fieldPath: spec.headGroupSpec.template.spec.securityContext }
    targets:
      - select: { kind: RayCluster }
        fieldPaths: [spec.workerGroupSpecs.*.template.spec.securityContext]
  - source: { kind: RayCluster, fieldPath: spec.headGroupSpec.template.spec.volumes }
    targets:
      - select: { kind: RayCluster }
        fieldPaths: [spec.workerGroupSpecs.*.template.spec.volumes]
        options: { create: true }
  - source: { kind: RayCluster, fieldPath: spec.headGroupSpec.template.spec.containers.0.volumeMounts }
    targets:
      - select: { kind: RayCluster }
        fieldPaths: [spec.workerGroupSpecs.*.template.spec.containers.0.volumeMounts]
        options: { create: true }
