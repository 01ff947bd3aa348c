# Lets the service read the records that the app `myapp` saved, as dapr://app-records/workers.
# It is a second component, because a keyPrefix on the app's own would hide the app's data from it.
apiVersion: dapr.io/v1alpha1
kind: Component
metadata:
  name: app-records
spec:
  type: state.sqlite
  version: v1
  metadata:
    - name: connectionString
      value: state.db
    - name: busyTimeout
      value: 10s
    - name: keyPrefix
      value: myapp
scopes:
  - keepalive
