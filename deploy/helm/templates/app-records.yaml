{{- if .Values.redisComponents.appId }}
# Reads the records that your app saved. Copy the type and the connection from the app's own store.
apiVersion: dapr.io/v1alpha1
kind: Component
metadata:
  name: app-records
spec:
  type: state.redis
  version: v1
  metadata:
    - name: redisHost
      value: {{ required "redisComponents.host is needed" .Values.redisComponents.host | quote }}
    - name: keyPrefix
      value: {{ .Values.redisComponents.appId | quote }}
scopes:
  - {{ .Release.Name }}
{{- end }}
