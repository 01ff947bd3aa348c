apiVersion: dapr.io/v1alpha1
kind: Component
metadata:
  name: pubsub
spec:
  type: pubsub.rabbitmq
  version: v1
  metadata:
    - name: connectionString
      value: amqp://localhost:5672
    # Otherwise a queue, and all that is in it, goes when its worker stops or its host dies.
    - name: deletedWhenUnused
      value: "false"
    # Otherwise a message is dropped if its subscription closes under it.
    - name: requeueInFailure
      value: "true"
    # Otherwise a subscription is sent its whole backlog at once, and the host must hold it in memory.
    - name: prefetchCount
      value: "200"
    # Otherwise a restart of the broker empties the queues. It is the publisher's component that counts.
    - name: deliveryMode
      value: "2"
