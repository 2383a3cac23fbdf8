apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: omtseg
spec:
  rayVersion: 2.61.0 # the image's, from constraints.txt
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300 # longer than the pause between two stages of a run
    securityContext: &container-security
      allowPrivilegeEscalation: false
      capabilities:
        drop: [ALL]

  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      num-cpus: "0" # losing the head loses the cluster, so no task may exhaust its memory
    template:
      metadata:
        annotations:
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
          karpenter.sh/do-not-disrupt: "true"
      spec:
        serviceAccountName: omtseg
        restartPolicy: Never
        securityContext: &pod-security
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          fsGroup: 1000
          seccompProfile:
            type: RuntimeDefault
        containers:
          - name: head
            image: omtseg
            securityContext: *container-security
            env:
              # Each worker group below, as maxReplicas x CPUs x GPUs. Ray does not tell a job these limits.
              - { name: OMTSEG_NODE_GROUPS, value: "32x8x0,2x32x4" }
            envFrom: &credentials
              - secretRef:
                  name: omtseg-s3
                  optional: true # absent when the service account has the bucket's role
            resources:
              # A default EKS node has a disk of 20 GiB, and the image takes much of it.
              requests: { cpu: "4", memory: 16Gi, ephemeral-storage: 2Gi }
              limits: { cpu: "4", memory: 16Gi }

  workerGroupSpecs:
    # Reading, mapping and scoring.
    - groupName: cpu
      replicas: 1
      minReplicas: 1
      maxReplicas: 32
      rayStartParams: {}
      template:
        spec:
          serviceAccountName: omtseg
          automountServiceAccountToken: false # only the head's autoscaler talks to Kubernetes
          restartPolicy: Never
          securityContext: *pod-security
          containers:
            - name: worker
              image: omtseg
              securityContext: *container-security
              envFrom: *credentials
              resources:
                requests: { cpu: "8", memory: 32Gi, ephemeral-storage: 2Gi }
                limits: { cpu: "8", memory: 32Gi }

    # Training and prediction. Four GPUs share a pod, so their gradients need not cross the network.
    # The cache of shards takes what disk the node can spare.
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 2
      rayStartParams: {}
      template:
        spec:
          serviceAccountName: omtseg
          automountServiceAccountToken: false
          restartPolicy: Never
          securityContext: *pod-security
          tolerations:
            - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
          containers:
            - name: worker
              image: omtseg
              securityContext: *container-security
              envFrom: *credentials
              resources:
                requests: { cpu: "32", memory: 160Gi, nvidia.com/gpu: "4", ephemeral-storage: 2Gi }
                limits: { cpu: "32", memory: 160Gi, nvidia.com/gpu: "4" }
