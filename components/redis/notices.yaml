# For KEEPALIVE_NOTICES=notices/keepalive. Each sidecar has its own consumer id, so each gets every notice.
apiVersion: dapr.io/v1alpha1
kind: Component
metadata:
  name: notices
spec:
  type: pubsub.redis
  version: v1
  metadata:
    - name: redisHost
      value: localhost:6379
    # On Kubernetes, use "{podName}".
    - name: consumerID
      value: "{uuid}"
    - name: maxLenApprox
      value: "100"
    # The read of a closed subscription takes one more notice. These two have it offered again within 3 s.
    - name: processingTimeout
      value: 2s
    - name: redeliverInterval
      value: "1000"
