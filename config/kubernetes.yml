# Runs pgcourier as a sidecar. Each pod has a relay, and the relays divide the shards between them.
apiVersion: v1
kind: ConfigMap
metadata:
  name: pgcourier
data:
  pgcourier.toml: |
    [http]
    listen = "0.0.0.0:9470"   # without a token, this serves only the health probes and metrics

    [sinks.live]
    type = "redis-pubsub"
    url = "${REDIS_URL}"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  replicas: 2
  selector:
    matchLabels: { app: shop }
  template:
    metadata:
      labels: { app: shop }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9470" }
    spec:
      containers:
        - name: shop
          image: shop:latest
      # A native sidecar (Kubernetes 1.29 and later) is stopped after the application,
      # so it can still deliver the application's last commits.
      initContainers:
        - name: pgcourier
          image: pgcourier:0.1.0   # built from the Dockerfile
          restartPolicy: Always
          args: [run, --config, /etc/pgcourier/pgcourier.toml, --log-format, json]
          envFrom:
            - secretRef: { name: shop }   # must define DATABASE_URL and REDIS_URL
          ports:
            - { name: pgcourier, containerPort: 9470 }
          livenessProbe:
            httpGet: { path: /healthz, port: pgcourier }
          resources:
            requests: { cpu: 50m, memory: 64Mi }
            limits: { memory: 256Mi }   # enough for 16 MiB messages; see "Memory" in docs/running.md
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
          volumeMounts:
            - { name: pgcourier, mountPath: /etc/pgcourier, readOnly: true }
      volumes:
        - name: pgcourier
          configMap: { name: pgcourier }
