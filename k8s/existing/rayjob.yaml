apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: omtseg-existing
spec:
  clusterSelector:
    ray.io/cluster: my-cluster
  entrypoint: >-
    omtseg train s3://my-bucket/labelled s3://my-bucket/runs/first
    --preset gpu --set train.device=cuda --set train.workers=4
    --skip-bad --allow-failures
