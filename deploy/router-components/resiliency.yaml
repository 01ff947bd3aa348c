# Generated from components/redis by deploy/generate.py. Edit your own copy freely.
# Kit workers need this on Redis. Without it, Dapr acknowledges a message whose subscription closes during its delivery.
# Give each Redis component that workers subscribe to its own target.
apiVersion: dapr.io/v1alpha1
kind: Resiliency
metadata:
  name: keepalive
spec:
  policies:
    retries:
      keepaliveRedelivery:
        policy: constant
        duration: 100ms
        # The component's processingTimeout ends the retries, and the message then stays pending on Redis.
        maxRetries: -1
  targets:
    components:
      pubsub:
        inbound:
          retry: keepaliveRedelivery
