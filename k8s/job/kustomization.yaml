# The base of train, tune and predict: a RayJob that lacks only its entrypoint.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: omtseg
resources:
  - ../cluster
  - rayjob.yaml
patches:
  # The RayCluster is only read here, and not applied.
  - target: { kind: RayCluster }
    patch: |
      - op: add
        path: /metadata/annotations
        value: { config.kubernetes.io/local-config: "true" }
replacements:
  - source: { kind: RayCluster, fieldPath: spec }
    targets:
      - select: { kind: RayJob }
        fieldPaths: [spec.rayClusterSpec]
        options: { create: true }
  - source: { kind: RayCluster, fieldPath: spec.headGroupSpec.template.spec.securityContext }
    targets:
      - select: { kind: RayJob }
        fieldPaths: [spec.submitterPodTemplate.spec.securityContext]
        options: { create: true }
  - source: { kind: RayCluster, fieldPath: spec.headGroupSpec.template.spec.containers.0.securityContext }
    targets:
      - select: { kind: RayJob }
        fieldPaths: [spec.submitterPodTemplate.spec.containers.0.securityContext]
        options: { create: true }
  - source: { kind: RayCluster, fieldPath: spec.headGroupSpec.template.spec.containers.0.image }
    targets:
      - select: { kind: RayJob }
        fieldPaths: [spec.submitterPodTemplate.spec.containers.0.image]
        options: { create: true }
