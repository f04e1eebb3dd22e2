# A relay on each node, for the job in kubernetes.yaml. See deploying.md.
# There, add --relayed to `coordinator serve`, and give the tasks these in place of COORDINATOR_ADDRESS:
#
#   - name: NODE_IP
#     valueFrom: {fieldRef: {fieldPath: status.hostIP}}
#   - {name: COORDINATOR_ADDRESS, value: "$(NODE_IP):7470"}
#   - {name: COORDINATOR_EMBED, value: "0"}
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
      containers:
        - name: relay
          image: YOUR_IMAGE
          command: [coordinator, relay, --address, "coordinator:7470", --bind, "[::]:7470"]
          ports:
            - {containerPort: 7470, hostPort: 7470}
          env:
            - name: COORDINATOR_HOST
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: COORDINATOR_TOKEN
              valueFrom:
                secretKeyRef: {name: coordinator, key: token}
