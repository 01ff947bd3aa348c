apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels:
    app.kubernetes.io/name: {{ .Release.Name }}
spec:
  {{- if or .Values.shards .Values.headless }}
  # Headless, so that a poke can name its shard.
  clusterIP: None
  {{- end }}
  {{- if .Values.shards }}
  # No other pod can answer for a shard, and one that is not ready still Touches its last good roster.
  publishNotReadyAddresses: true
  {{- end }}
  selector:
    app.kubernetes.io/name: {{ .Release.Name }}
  ports:
    - name: http
      port: 8700
      targetPort: http
