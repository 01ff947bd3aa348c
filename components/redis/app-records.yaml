# Lets the service read the records that the app `myapp` saved, as dapr://app-records/workers.
# It is a second component, because a keyPrefix on the app's own would hide the app's data from it.
apiVersion: dapr.io/v1alpha1
kind: Component
metadata:
  name: app-records
spec:
  type: state.redis
  version: v1
  metadata:
    - name: redisHost
      value: localhost:6379
    - name: keyPrefix
      value: myapp
scopes:
  - keepalive
