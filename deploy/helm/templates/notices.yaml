{{- if .Values.redisComponents.notices }}
apiVersion: dapr.io/v1alpha1
kind: Component
metadata:
  name: notices
spec:
  type: pubsub.redis
  version: v1
  metadata:
    - name: redisHost
      value: {{ required "redisComponents.host is needed" .Values.redisComponents.host | quote }}
    # With the default, the app id, pods would compete for each notice and only one would sweep.
    - name: consumerID
      value: "{podName}"
    - name: maxLenApprox
      value: "100"
    # The read of a closed subscription takes one more notice. These two have it offered again within 3 s.
    - name: processingTimeout
      value: 2s
    - name: redeliverInterval
      value: "1000"
# Add the app id of each host that publishes notices. Without scopes, a wrong address here would stop
# every sidecar in the namespace from starting.
scopes:
  - {{ .Release.Name }}
{{- end }}
