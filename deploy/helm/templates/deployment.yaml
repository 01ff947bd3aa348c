apiVersion: apps/v1
kind: {{ if .Values.shards }}StatefulSet{{ else }}Deployment{{ end }}
metadata:
  name: {{ .Release.Name }}
spec:
  {{- if .Values.shards }}
  replicas: {{ .Values.shards }}
  serviceName: {{ .Release.Name }}
  # One pod that is not ready must not keep the later shards from starting.
  podManagementPolicy: Parallel
  {{- else }}
  # All are active, because a second Touch is harmless.
  replicas: {{ .Values.replicas }}
  {{- end }}
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ .Release.Name }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: {{ .Release.Name }}
      annotations:
        # There is no app port: Dapr never calls the service, and other apps cannot reach it through Dapr.
        dapr.io/enabled: "true"
        dapr.io/app-id: {{ .Release.Name }}
        dapr.io/api-token-secret: {{ .Values.tokens.daprSecret }}
        dapr.io/log-as-json: "true"
        dapr.io/sidecar-cpu-request: 100m
        dapr.io/sidecar-cpu-limit: "1"
        dapr.io/sidecar-memory-request: 128Mi
        dapr.io/sidecar-memory-limit: 512Mi
        checksum/settings: {{ include (print .Template.BasePath "/settings.yaml") . | sha256sum }}
        prometheus.io/scrape: "true"
        prometheus.io/port: "8700"
        prometheus.io/path: /metrics
    spec:
      {{- include "keepalive.podSettings" .Release.Name | nindent 6 }}
      containers:
        - name: keepalive
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          envFrom:
            - configMapRef:
                name: {{ .Release.Name }}
          env:
            {{- include "keepalive.serviceEnv" . | nindent 12 }}
            {{- with .Values.roster.urlSecret }}
            - name: KEEPALIVE_ROSTER
              valueFrom:
                secretKeyRef:
                  name: {{ . }}
                  key: url
            {{- end }}
            {{- with .Values.roster.tokenSecret }}
            - name: KEEPALIVE_ROSTER_TOKEN
              valueFrom:
                secretKeyRef:
                  name: {{ . }}
                  key: token
            {{- end }}
            {{- with .Values.shards }}
            - name: POD_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            - name: KEEPALIVE_SHARD
              value: $(POD_INDEX)/{{ . }}
            {{- end }}
          {{- include "keepalive.servicePort" . | nindent 10 }}
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 5
            timeoutSeconds: 5
          {{- include "keepalive.containerSettings" . | nindent 10 }}
