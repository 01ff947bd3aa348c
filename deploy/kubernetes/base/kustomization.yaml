# Generated from deploy/helm by deploy/generate.py. Edit your own copy freely.
# Apply it in the namespace of the hosts. Under `images`, add newName, with the place that you pushed to.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- deployment.yaml
- service.yaml
- disruption-budget.yaml
- components/app-records.yaml
- components/notices.yaml
images:
- name: dapr-keepalive
  newTag: 0.3.0
configMapGenerator:
- name: keepalive
  literals:
  - KEEPALIVE_ROSTER=dapr://app-records/workers
  - KEEPALIVE_PLACEMENT_URL=dapr-placement-server.dapr-system:9090,dapr-scheduler-server.dapr-system:9090
  - KEEPALIVE_NOTICES=notices/keepalive
