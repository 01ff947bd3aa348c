{{/* The argument is the workload's name. */}}
{{- define "keepalive.podSettings" -}}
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
        app.kubernetes.io/name: {{ . }}
{{- end }}

{{/* The variables that every container of the service has. */}}
{{- define "keepalive.serviceEnv" -}}
# The injector sets this on the sidecar only. The placement watch picks its table by it.
- name: NAMESPACE
  valueFrom:
    fieldRef:
      fieldPath: metadata.namespace
# The injector gives the token to the sidecar only, and always from the key `token`.
- name: DAPR_API_TOKEN
  valueFrom:
    secretKeyRef:
      name: {{ .Values.tokens.daprSecret }}
      key: token
- name: KEEPALIVE_ADMIN_TOKEN
  valueFrom:
    secretKeyRef:
      name: {{ .Values.tokens.adminSecret }}
      key: token
{{- end }}

{{/* The service's port, with the probes that restart it. */}}
{{- define "keepalive.servicePort" -}}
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
{{- end }}

{{/* The limits and the restrictions of every container. */}}
{{- define "keepalive.containerSettings" -}}
resources:
  {{- toYaml .Values.resources | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{/* The argument is the workload's name. */}}
{{- define "keepalive.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ . }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ . }}
{{- end }}

{{/* The argument has the workload's `name` and the monitor's `labels`. */}}
{{- define "keepalive.podMonitor" -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .name }}
  labels: {{ toJson .labels }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: {{ .name }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
{{- end }}
