apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -tune
resources:
  - ../job
patches:
  - target: { kind: RayJob }
    patch: |
      - op: add
        path: /spec/entrypoint
        value: >-
          omtseg tune s3://my-bucket/labelled s3://my-bucket/runs/dilation --space dilation
          --preset gpu --set train.device=cuda --set train.workers=1
          --skip-bad --allow-failures
