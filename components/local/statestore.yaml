# State with no server. The file is made in the directory that the sidecar starts in.
apiVersion: dapr.io/v1alpha1
kind: Component
metadata:
  name: statestore
spec:
  type: state.sqlite
  version: v1
  metadata:
    - name: connectionString
      value: state.db
    - name: busyTimeout
      value: 10s
    - name: actorStateStore
      value: "true"
