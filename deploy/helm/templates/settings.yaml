{{- if regexMatch "://[^/@]*:[^/@]*@|(?i)(password|token|sig)=" .Values.roster.url }}
{{- fail "roster.url has a secret in it, which anyone could read in a ConfigMap: use roster.urlSecret" }}
{{- end }}
{{- range $name, $_ := .Values.settings }}
{{- if has $name (list "KEEPALIVE_ROSTER" "KEEPALIVE_PLACEMENT_URL" "KEEPALIVE_NOTICES" "KEEPALIVE_SHARD" "KEEPALIVE_LISTEN" "RUNTIME_WORKER_POKE_INTERVAL_SECONDS" "KEEPALIVE_ADMIN_TOKEN" "KEEPALIVE_ROSTER_TOKEN" "DAPR_API_TOKEN") }}
{{- fail (printf "settings.%s is set by the chart itself: see values.yaml" $name) }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
data:
  {{- if not .Values.roster.urlSecret }}
  KEEPALIVE_ROSTER: {{ .Values.roster.url | quote }}
  {{- end }}
  {{- with .Values.intervalSeconds }}
  RUNTIME_WORKER_POKE_INTERVAL_SECONDS: {{ toJson . | quote }}
  {{- end }}
  {{- if .Values.placement.enabled }}
  KEEPALIVE_PLACEMENT_URL: {{ .Values.placement.url | quote }}
  {{- end }}
  {{- with .Values.notices }}
  KEEPALIVE_NOTICES: {{ quote . }}
  {{- end }}
  {{- range $name, $value := .Values.settings }}
  {{ quote $name }}: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
  {{- end }}
