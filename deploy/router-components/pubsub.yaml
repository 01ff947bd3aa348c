# Generated from components/redis by deploy/generate.py. Edit your own copy freely.
apiVersion: dapr.io/v1alpha1
kind: Component
metadata:
  name: pubsub
spec:
  type: pubsub.redis
  version: v1
  metadata:
    - name: redisHost
      value: redis:6379
    # Each subscription holds a connection. Past the pool, no more can open.
    - name: poolSize
      value: "8000"
    # A closed subscription keeps its connection until its read ends. Older patches of Dapr have no default limit.
    - name: readTimeout
      value: 30s
    # A message that such a read took, or a host that died, is offered again after this long.
    # The kit acknowledges sooner, however slow its handlers are. Other subscribers may need more.
    - name: processingTimeout
      value: 2s
    # How often each subscription looks for such messages. In milliseconds: before 1.19, Dapr ignores a unit.
    - name: redeliverInterval
      value: "1000"
    # The messages in flight, over all topics. More makes actor calls fuller. If they are large, lower it to save memory.
    - name: concurrency
      value: "2000"
    # What each subscription reads ahead, and so keeps waiting toward processingTimeout. It is also the most that
    # one gets back in each redeliverInterval, so less would slow the recovery from a kill.
    - name: queueDepth
      value: "50"
