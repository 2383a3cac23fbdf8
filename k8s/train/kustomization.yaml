apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -train
resources:
  - ../job
patches:
  - target: { kind: RayJob }
    patch: |
      - op: add
        path: /spec/entrypoint
        value: >-
          omtseg train s3://my-bucket/labelled s3://my-bucket/runs/first
          --preset gpu --set train.device=cuda --set train.workers=4
          --skip-bad --allow-failures
