# Generated from deploy/helm by deploy/generate.py. Edit your own copy freely.
apiVersion: v1
kind: Service
metadata:
  name: keepalive
  labels:
    app.kubernetes.io/name: keepalive
spec:
  selector:
    app.kubernetes.io/name: keepalive
  ports:
    - name: http
      port: 8700
      targetPort: http
