apiVersion: dapr.io/v1alpha1
kind: Component
metadata:
  name: pubsub
spec:
  type: pubsub.redis
  version: v1
  metadata:
    - name: redisHost
      value: localhost:6379
    # Each subscription holds a connection. Past the pool, streams look up but get nothing.
    - name: poolSize
      value: "5000"
    # A closed subscription keeps its connection until its read ends. With no limit, they fill the pool.
    - name: readTimeout
      value: 5m
    # A message that such a read took, or a host that died, is offered again after this long.
    # A handler that takes longer sees its message twice.
    - name: processingTimeout
      value: 15s
    # In milliseconds: Dapr ignores a value with a unit.
    - name: redeliverInterval
      value: "5000"
