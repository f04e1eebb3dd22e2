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
      volumes:
        - name: state
          persistentVolumeClaim: {claimName: coordinator}
      containers:
        - name: coordinator
          image: YOUR_IMAGE
          command: [coordinator, serve, --tasks, "8", --bind, "[::]:7470", --http, "[::]:7471"]
          args: [--state-dir, /state]
          volumeMounts:
            - {name: state, mountPath: /state}
          env:
            - name: COORDINATOR_TOKEN
              valueFrom:
                secretKeyRef: {name: coordinator, key: token}
          readinessProbe:
            httpGet: {path: /healthz, port: 7471}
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
      # A pod that has checkpointed after a preemption notice is replaced, and uses up no retry.
      - action: Ignore
        onExitCodes: {containerName: task, operator: In, values: [75]}
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      containers:
        - name: task
          image: YOUR_IMAGE
          # The directory must be on a volume that outlives the pod.
          command: [./train, /checkpoints]
          env:
            - {name: TRAIN_PREEMPT_STATUS, value: "75"}
            - {name: COORDINATOR_ADDRESS, value: "coordinator:7470"}
            - {name: COORDINATOR_TASKS, value: "8"}
            - name: COORDINATOR_TOKEN
              valueFrom:
                secretKeyRef: {name: coordinator, key: token}
