apiVersion: apps/v1
kind: Deployment
metadata: {name: reconciler, namespace: reconciler}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: reconciler}
  template:
    metadata:
      labels: {app.kubernetes.io/name: reconciler}
    spec:
      serviceAccountName: reconciler
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: reconciler}
      containers:
        - name: server
          image: gpu-reconciler
          args: [serve, --kubernetes, --listen, "0.0.0.0:8640", --git, $(REPO), --branch, $(BRANCH)]
          envFrom:
            - configMapRef: {name: reconciler-settings}
          env:
            - name: RECONCILER_POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports: [{name: https, containerPort: 8640}]
          # Not /healthz, which fails while the loop can't act: that is when `status` has to get through.
          readinessProbe: {tcpSocket: {port: https}}
          livenessProbe: {tcpSocket: {port: https}, initialDelaySeconds: 30}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: scratch, mountPath: /tmp}]
      volumes: [{name: scratch, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata: {name: reconciler, namespace: reconciler}
spec:
  # The replica that holds the lease gives itself this label.
  selector: {gpu-reconciler/leader: "true"}
  ports: [{name: https, port: 8640, targetPort: https}]
