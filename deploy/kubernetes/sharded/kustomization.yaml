# Generated from deploy/helm by deploy/generate.py. Edit your own copy freely.
# One pod for each shard. The number in KEEPALIVE_SHARD is copied from the number of pods.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- ../base
patches:
- path: stateful-set.yaml
  target:
    kind: Deployment
  options:
    allowKindChange: true
- target:
    kind: Service
  patch: '[{"op": "add", "path": "/spec/clusterIP", "value": "None"}, {"op": "add",
    "path": "/spec/publishNotReadyAddresses", "value": true}]'
replacements:
- source:
    kind: StatefulSet
    fieldPath: spec.replicas
  targets:
  - select:
      kind: StatefulSet
    fieldPaths:
    - spec.template.spec.containers.[name=keepalive].env.[name=KEEPALIVE_SHARD].value
    options:
      delimiter: /
      index: 1
