{{- if (.Values.router).enabled }}
{{- $name := printf "%s-router" .Release.Name }}
{{- $image := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  replicas: {{ .Values.router.replicas }}
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ $name }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: {{ $name }}
      annotations:
        dapr.io/enabled: "true"
        dapr.io/app-id: {{ $name }}
        dapr.io/app-port: "8701"
        dapr.io/api-token-secret: {{ .Values.tokens.daprSecret }}
        dapr.io/app-token-secret: {{ .Values.tokens.daprSecret }}
        dapr.io/log-as-json: "true"
        dapr.io/sidecar-cpu-request: 100m
        dapr.io/sidecar-cpu-limit: "1"
        dapr.io/sidecar-memory-request: 128Mi
        dapr.io/sidecar-memory-limit: 512Mi
        {{- /* These annotations give both services one job, in which different shard counts raise an alert. */}}
        {{- if not .Values.shards }}
        prometheus.io/scrape: "true"
        prometheus.io/port: "8700"
        prometheus.io/path: /metrics
        {{- end }}
    spec:
      {{- include "keepalive.podSettings" $name | nindent 6 }}
      containers:
        - name: router
          image: {{ quote $image }}
          args: [router]
          env:
            - name: APP_PORT
              value: "8701"
            {{- range list "DAPR_API_TOKEN" "APP_API_TOKEN" }}
            - name: {{ . }}
              valueFrom:
                secretKeyRef:
                  name: {{ $.Values.tokens.daprSecret }}
                  key: token
            {{- end }}
          # The app listens on loopback, which the kubelet's HTTP probes cannot reach. The sidecar's own probe makes
          # the pod ready.
          {{- range $probe, $period := dict "startupProbe" 3 "livenessProbe" 10 }}
          {{ $probe }}:
            exec:
              command:
                - python
                - -Sc
                - |
                  import http.client, os, sys
                  connection = http.client.HTTPConnection("127.0.0.1", int(os.environ["APP_PORT"]), timeout=5)
                  connection.request("GET", "/healthz", headers={"dapr-api-token": os.environ["APP_API_TOKEN"]})
                  sys.exit(connection.getresponse().status != 200)
            periodSeconds: {{ $period }}
            timeoutSeconds: 8
            failureThreshold: {{ div 60 $period }}
          {{- end }}
          {{- include "keepalive.containerSettings" . | nindent 10 }}
        # A process reads one roster, so the router's has its own service. It has no readiness probe, because Dapr
        # would then stop sending requests to the router.
        - name: keepalive
          image: {{ quote $image }}
          env:
            - name: KEEPALIVE_ROSTER
              value: kit://KeepaliveRouter
            {{- if .Values.placement.enabled }}
            - name: KEEPALIVE_PLACEMENT_URL
              value: {{ quote .Values.placement.url }}
            {{- end }}
            {{- include "keepalive.serviceEnv" . | nindent 12 }}
          {{- include "keepalive.servicePort" . | nindent 10 }}
          {{- include "keepalive.containerSettings" . | nindent 10 }}
---
{{ include "keepalive.disruptionBudget" $name }}
{{- if .Values.monitoring.podMonitor }}
---
{{ include "keepalive.podMonitor" (dict "name" $name "labels" .Values.monitoring.labels) }}
{{- end }}
{{- with .Values.router.redisPubsubs }}
---
# Without this, Dapr acknowledges a message whose subscription closes during its delivery.
apiVersion: dapr.io/v1alpha1
kind: Resiliency
metadata:
  name: {{ $name }}
spec:
  policies:
    retries:
      keepaliveRedelivery:
        policy: constant
        duration: 100ms
        maxRetries: -1
  targets:
    components:
      {{- range . }}
      {{ quote . }}:
        inbound:
          retry: keepaliveRedelivery
      {{- end }}
scopes:
  - {{ $name }}
{{- end }}
{{- end }}
