# Give this account the bucket's role, and no keys are needed. KubeRay adds the rights that its autoscaler needs.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: omtseg
  # annotations:
  #   eks.amazonaws.com/role-arn: arn:aws:iam::ACCOUNT:role/ROLE
