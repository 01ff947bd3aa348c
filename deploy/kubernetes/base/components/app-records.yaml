# Generated from deploy/helm by deploy/generate.py. Edit your own copy freely.
# Reads the records that your app saved. Copy the type and the connection from the app's own store.
apiVersion: dapr.io/v1alpha1
kind: Component
metadata:
  name: app-records
spec:
  type: state.redis
  version: v1
  metadata:
    - name: redisHost
      value: "redis:6379"
    - name: keyPrefix
      value: "myapp"
scopes:
  - keepalive
