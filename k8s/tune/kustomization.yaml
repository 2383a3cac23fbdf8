apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
nameSuffix: -tune
resources:
  - ../job
patches:
  # The preset and the workers are those of k8s/train, so the trials have its batch and its rate.
  - target: { kind: RayJob }
    patch: |
      - op: add
        path: /spec/entrypoint
        value: >-
          omtseg tune s3://my-bucket/labelled s3://my-bucket/runs/dilation --space dilation
          --preset gpu --set train.device=cuda --set train.workers=4
          --skip-bad --allow-failures
