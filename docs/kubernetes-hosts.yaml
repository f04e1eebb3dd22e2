# It needs a Secret named "coordinator" with the key "token", and your own image. See run.md.
apiVersion: v1
kind: Service
metadata:
  name: coordinator
spec:
  # Headless, so that no proxy stands between a host and the coordinator.
  clusterIP: None
  selector: {app: coordinator}
  ports:
    - {name: hosts, port: 7470}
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
          command: [coordinator, serve, --bind, "[::]:7470", --http, "[::]:7471"]
          args:
            - --nodes=2:4
            - --max-restarts=10
            - --hang-timeout=10m
            - --state-dir=/state
            # After an eviction, the new pod may start before the old one has ended.
            - --standby
            # A lost node's volume takes 6 min or more to detach.
            - --recovery-timeout=30m
            # New pods may have to wait for nodes, and for their image.
            - --connect-timeout=30m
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
  completions: 4
  parallelism: 4
  # A replacement has its predecessor's host name, so it must not start while that one is draining.
  podReplacementPolicy: Failed
  # This counts failed pods. The coordinator counts the tasks' restarts.
  # No status fails the Job at once, since 1 or 2 may be one host's own trouble. If the job itself has
  # failed, each new pod is told so and runs nothing, and the retries are used up in about 70 s.
  backoffLimitPerIndex: 3
  # MAX - MIN of --nodes. The others go on without such an index, though the Job then ends as Failed.
  maxFailedIndexes: 2
  podFailurePolicy:
    rules:
      # A pod that was evicted is replaced, and uses up no retry.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
      - action: Ignore
        onExitCodes: {containerName: host, operator: In, values: [75]}
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      # Longer than --preempt-grace.
      terminationGracePeriodSeconds: 45
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
      containers:
        - name: host
          image: YOUR_IMAGE
          # A pod may start while the coordinator is away, so it waits as long as the others do.
          command: [coordinator, run, --join, "coordinator:7470", --connect-timeout, 30m, -n, gpu, --]
          args: [./train, /checkpoints]
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
          resources:
            limits: {nvidia.com/gpu: 8}
          env:
            - name: COORDINATOR_TOKEN
              valueFrom:
                secretKeyRef: {name: coordinator, key: token}
