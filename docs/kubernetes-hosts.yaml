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
          command: [coordinator, serve, --bind, "[::]:7470", --http, "[::]:7471"]
          args: [--nodes, "2:4", --max-restarts, "10", --state-dir, /state]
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
  completions: 4
  parallelism: 4
  # A replacement has its predecessor's host name, so it must not start while that one is draining.
  podReplacementPolicy: Failed
  # This counts lost pods. The coordinator counts the tasks' restarts.
  backoffLimit: 10
  podFailurePolicy:
    rules:
      # A pod that was evicted is replaced, and uses up no retry.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
      - action: Ignore
        onExitCodes: {containerName: host, operator: In, values: [75]}
      # The job has failed for good. New pods would begin another.
      - action: FailJob
        onExitCodes: {containerName: host, operator: In, values: [1, 2]}
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      # Longer than --preempt-grace.
      terminationGracePeriodSeconds: 45
      containers:
        - name: host
          image: YOUR_IMAGE
          # The directory must be on a volume that all pods share.
          command: [coordinator, run, --join, "coordinator:7470", -n, gpu, --, ./train, /checkpoints]
          resources:
            limits: {nvidia.com/gpu: 8}
          env:
            - name: COORDINATOR_TOKEN
              valueFrom:
                secretKeyRef: {name: coordinator, key: token}
