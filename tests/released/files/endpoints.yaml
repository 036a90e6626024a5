version: 1
endpoints:
- address: 127.0.0.1
  port: 18000
  labels:
    topology.kubernetes.io/rack: rack-0
- address: 127.0.0.1
  port: 18001
  labels:
    topology.kubernetes.io/rack: rack-1
