# A relay on each node, for the job in kubernetes.yaml. See deploying.md.
# There, give the tasks these in place of COORDINATOR_ADDRESS:
#
#   - name: COORDINATOR_ADDRESS
#     valueFrom: {fieldRef: {fieldPath: status.hostIP}}
#   - {name: COORDINATOR_EMBED, value: "0"}
#
# The address has no port, which means 7470. With one, IPv6 would need brackets, and IPv4 must have none.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: relay
spec:
  selector:
    matchLabels: {app: relay}
  template:
    metadata:
      labels: {app: relay}
    spec:
      enableServiceLinks: false
      # A task may be on any node, and those with GPUs are usually tainted.
      tolerations:
        - {operator: Exists}
      containers:
        - name: relay
          image: YOUR_IMAGE
          command: [coordinator, relay, --address, "coordinator:7470", --bind, "[::]:7470"]
          # A pod that requests nothing is the first to be evicted.
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          ports:
            - {containerPort: 7470, hostPort: 7470}
          env:
            - name: COORDINATOR_HOST
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: COORDINATOR_TOKEN
              valueFrom:
                secretKeyRef: {name: coordinator, key: token}
