# A job for Kubeflow Trainer 2. It needs a Secret named "coordinator" with the key "token", and your own
# image. See run.md.
# Every pod mounts it, so its storage class must be a shared file system.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: coordinator
  labels: {trainer.kubeflow.org/framework: torch}
spec:
  mlPolicy:
    # This has Kubeflow set the PET_* variables, which make the first pod hold the coordinator.
    torch: {}
  template:
    spec:
      replicatedJobs:
        # Kubeflow finds the pods by this label, and by the name "node" here and on the container.
        - name: node
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
            spec:
              completionMode: Indexed
              # If the first pod is lost, or --max-restarts is used up, all exit with 1, and new pods start
              # from the checkpoint. Counted by index, that is one retry.
              backoffLimitPerIndex: 2
              maxFailedIndexes: 0
              podFailurePolicy:
                rules:
                  # A pod that was evicted is replaced, and uses up no retry.
                  - action: Ignore
                    onPodConditions: [{type: DisruptionTarget}]
                  - action: Ignore
                    onExitCodes: {containerName: node, operator: In, values: [75]}
              template:
                spec:
                  restartPolicy: Never
                  enableServiceLinks: false
                  # Longer than --preempt-grace.
                  terminationGracePeriodSeconds: 45
                  tolerations:
                    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
                  # A new volume belongs to root, and the image's user may be another.
                  securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
                  volumes:
                    - name: checkpoints
                      persistentVolumeClaim: {claimName: checkpoints}
                    # NCCL and DataLoader workers need more than a container's 64 MiB.
                    - name: shm
                      emptyDir: {medium: Memory}
                  containers:
                    - name: node
                      image: YOUR_IMAGE
                      command: [coordinator, torchrun, --max-restarts=3, --hang-timeout=10m, train.py]
                      volumeMounts:
                        - {name: checkpoints, mountPath: /checkpoints}
                        - {name: shm, mountPath: /dev/shm}
                      env:
                        - name: COORDINATOR_TOKEN
                          valueFrom:
                            secretKeyRef: {name: coordinator, key: token}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef: {kind: TrainingRuntime, name: coordinator}
  trainer:
    numNodes: 4
    resourcesPerNode:
      limits: {nvidia.com/gpu: 8}
