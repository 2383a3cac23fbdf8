apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: omtseg
spec:
  # A retry starts a new cluster and runs the same command, which resumes from the bucket.
  # Any exit status but 0 causes one, so the commands are told not to fail for a single case.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  # The operator's default submitter has no security context, so the namespace would refuse it.
  submitterPodTemplate:
    spec:
      automountServiceAccountToken: false
      restartPolicy: Never
      containers:
        - name: submitter
          resources:
            requests: &size { cpu: 500m, memory: 1Gi }
            limits: *size
