apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -predict
resources:
  - ../job
patches:
  - target: { kind: RayJob }
    patch: |
      - op: add
        path: /spec/entrypoint
        value: >-
          omtseg predict s3://my-bucket/runs/first/model s3://my-bucket/scans s3://my-bucket/masks
          --device cuda --allow-failures
