# Generated from deploy/helm by deploy/generate.py. Edit your own copy freely.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: keepalive
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: keepalive
