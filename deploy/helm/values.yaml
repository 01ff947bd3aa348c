# Install it in the namespace of the hosts: Dapr shows actors to no other. The release's name is the Dapr app id.
image:
  repository: dapr-keepalive
  # The chart's own version, if empty.
  tag: ""

# All replicas are active, because a second Touch is harmless.
replicas: 2
# Above 0, this many pods each keep a part of the workers, and `replicas` is not used. It needs Kubernetes 1.28.
shards: 0
# Shards need a Service with no address of its own, and Kubernetes cannot change that later. With false, the Service
# has an address while `shards` is 0, and you must delete it before you change between replicas and shards.
headless: true

intervalSeconds: null

roster:
  url: dapr://statestore/workers
  # For a URL with a password in it: the Secret that has the URL under the key `url`. It takes the place of `url`.
  urlSecret: ""
  # For a roster from a URL or another app: the Secret that has its bearer token under the key `token`.
  tokenSecret: ""

# Each of these Secrets must exist, and have the key `token`.
tokens:
  adminSecret: keepalive-admin
  daprSecret: keepalive-dapr

placement:
  enabled: true
  # The service follows whichever of these places actors, so the value suits both and survives a switch.
  url: dapr-placement-server.dapr-system:9090,dapr-scheduler-server.dapr-system:9090

# PUBSUB/TOPIC
notices: ""

# Any other variables, such as KEEPALIVE_RECORD_KEY.
settings: {}

# Two components on Redis. `app-records` reads the keys of the app `appId`, and `notices` carries notices.
redisComponents:
  host: ""
  appId: ""
  notices: false

# The app that delivers topics to actors in any language, with a service that keeps it alive. Its Dapr app id is the
# release's name with `-router`. That id needs your actor state store and your pub/sub components in its scope.
router:
  enabled: false
  replicas: 2
  # The names of those pub/sub components that are on Redis. Each gets the retry policy that the router needs there.
  redisPubsubs: []

# For each container.
resources:
  requests:
    cpu: 100m
    memory: 128Mi
  limits:
    cpu: "1"
    memory: 512Mi

monitoring:
  # These two need the Prometheus operator.
  podMonitor: false
  prometheusRule: false
  # A ConfigMap that Grafana's sidecar finds by its label.
  dashboard: false
  # For those three, so that your operator selects them.
  labels: {}
