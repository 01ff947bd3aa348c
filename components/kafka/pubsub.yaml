apiVersion: dapr.io/v1alpha1
kind: Component
metadata:
  name: pubsub
spec:
  type: pubsub.kafka
  version: v1
  metadata:
    - name: brokers
      value: localhost:9092
    - name: authType
      value: none
    # Otherwise a topic loses what is published before its first message has been handled.
    - name: initialOffset
      value: oldest
    # Each subscription that opens or closes stops all of the app's, until every host's next heartbeat.
    - name: heartbeatInterval
      value: 100ms
    # A host that is killed stops them for this long. It is the least that a broker allows by default.
    - name: sessionTimeout
      value: 6s
