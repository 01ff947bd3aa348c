# The sample host and the service, for the Dapr CLI. With the virtual environment active:
#
#   dapr run -f deploy/dapr.yaml
#
# The CLI starts each app and its sidecar in appDirPath. Both apps name the project's root, so that
# state.db is one file for the sidecars that write it and the service that reads it.
version: 1
common:
  resourcesPaths:
    - ../components/local
  # This covers Dapr's HTTP and gRPC APIs. The CLI has no such setting for the internal and metrics ports.
  apiListenAddresses: 127.0.0.1
apps:
  - appID: myapp
    appDirPath: ..
    appPort: 8701
    daprHTTPPort: 3500
    command: [python, -m, dapr_keepalive.demo.host]
  - appID: keepalive
    appDirPath: ..
    daprHTTPPort: 3501
    command: [dapr-keepalive, serve]
    env:
      KEEPALIVE_ROSTER: sqlite:///state.db
      KEEPALIVE_RECORD_KEY: "myapp||{type}||{id}||keepalive"
