# Generated from deploy/helm by deploy/generate.py. Edit your own copy freely.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: keepalive
spec:
  # All are active, because a second Touch is harmless.
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: keepalive
  template:
    metadata:
      labels:
        app.kubernetes.io/name: keepalive
      annotations:
        # There is no app port: Dapr never calls the service, and other apps cannot reach it through Dapr.
        dapr.io/enabled: "true"
        dapr.io/app-id: keepalive
        dapr.io/api-token-secret: keepalive-dapr
        dapr.io/log-as-json: "true"
        dapr.io/sidecar-cpu-request: 100m
        dapr.io/sidecar-cpu-limit: "1"
        dapr.io/sidecar-memory-request: 128Mi
        dapr.io/sidecar-memory-limit: 512Mi
        prometheus.io/scrape: "true"
        prometheus.io/port: "8700"
        prometheus.io/path: /metrics
    spec:
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: keepalive
      containers:
        - name: keepalive
          image: "dapr-keepalive:0.3.0"
          envFrom:
            - configMapRef:
                name: keepalive
          env:
            # The injector sets this on the sidecar only. The placement watch picks its table by it.
            - name: NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            # The injector gives the token to the sidecar only, and always from the key `token`.
            - name: DAPR_API_TOKEN
              valueFrom:
                secretKeyRef:
                  name: keepalive-dapr
                  key: token
            - name: KEEPALIVE_ADMIN_TOKEN
              valueFrom:
                secretKeyRef:
                  name: keepalive-admin
                  key: token
          ports:
            - name: http
              containerPort: 8700
          startupProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 2
            failureThreshold: 30
          # Not /readyz: a restart while the store is down would lose the last good roster.
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            limits:
              cpu: "1"
              memory: 512Mi
            requests:
              cpu: 100m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
