# Generated from deploy/helm by deploy/generate.py. Edit your own copy freely.
# /spec/replicas is the number of shards. Change it here and apply: `kubectl scale` does not tell the pods.
- op: replace
  path: /kind
  value: StatefulSet
- op: replace
  path: /spec/replicas
  value: 3
- op: add
  path: /spec/serviceName
  value: keepalive
- op: add
  path: /spec/podManagementPolicy
  value: Parallel
- op: add
  path: /spec/template/spec/containers/0/env/-
  value:
    name: POD_INDEX
    valueFrom:
      fieldRef:
        fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
- op: add
  path: /spec/template/spec/containers/0/env/-
  value:
    name: KEEPALIVE_SHARD
    value: $(POD_INDEX)/3
