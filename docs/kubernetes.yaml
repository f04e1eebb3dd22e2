# It needs a Secret named "coordinator" with the key "token", and your own image. See run.md.
apiVersion: v1
kind: Service
metadata:
  name: coordinator
spec:
  # Headless, so that no proxy stands between a task and the coordinator.
  clusterIP: None
  selector: {app: coordinator}
  ports:
    - {name: tasks, port: 7470}
    - {name: status, port: 7471}
---
# Use a block volume, and delete it before another job; see deploying.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: coordinator
spec:
  accessModes: [ReadWriteOnce]
  resources:
    # Twice the store's limit.
    requests: {storage: 8Gi}
---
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
apiVersion: apps/v1
kind: Deployment
metadata:
  name: coordinator
spec:
  replicas: 1
  # The old pod must let go of the volume first.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: coordinator}
  template:
    metadata:
      labels: {app: coordinator}
    spec:
      enableServiceLinks: false
      # A new volume belongs to root, and the image's user may be another.
      securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      # Leave a lost node after 30 s, and not the usual 5 min.
      tolerations:
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
      volumes:
        - name: state
          persistentVolumeClaim: {claimName: coordinator}
      containers:
        - name: coordinator
          image: YOUR_IMAGE
          command: [coordinator, serve, --tasks, "8", --bind, "[::]:7470", --http, "[::]:7471"]
          args:
            - --state-dir=/state
            # After an eviction, the new pod may start before the old one has ended.
            - --standby
            # A lost node's volume takes 6 min or more to detach.
            - --recovery-timeout=30m
          volumeMounts:
            - {name: state, mountPath: /state}
          env:
            - name: COORDINATOR_TOKEN
              valueFrom:
                secretKeyRef: {name: coordinator, key: token}
          # A pod that requests nothing is the first to be evicted.
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          # Loading a large state must not count as a hang.
          startupProbe:
            httpGet: {path: /healthz, port: 7471}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /healthz, port: 7471}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: 7471}
            timeoutSeconds: 5
            failureThreshold: 6
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 8
  parallelism: 8
  # One failure ends all eight pods. Counted by index, that is one retry and one short delay for each.
  backoffLimitPerIndex: 3
  # The others cannot go on without an index that has used up its retries.
  maxFailedIndexes: 0
  podFailurePolicy:
    rules:
      # A pod that was evicted, or has checkpointed after a preemption notice, is replaced and uses up no retry.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
      - action: Ignore
        onExitCodes: {containerName: task, operator: In, values: [75]}
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
      containers:
        - name: task
          image: YOUR_IMAGE
          command: [./train, /checkpoints]
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
          env:
            - {name: TRAIN_PREEMPT_STATUS, value: "75"}
            - {name: COORDINATOR_ADDRESS, value: "coordinator:7470"}
            - {name: COORDINATOR_TASKS, value: "8"}
            # The coordinator may be away, and other pods may have to wait for nodes.
            - {name: COORDINATOR_CONNECT_TIMEOUT, value: 30m}
            - name: COORDINATOR_TOKEN
              valueFrom:
                secretKeyRef: {name: coordinator, key: token}
