apiVersion: v2
name: dapr-keepalive
description: Keeps Dapr actors that hold subscriptions listening.
version: 0.3.0
appVersion: 0.3.0
