# The ranges and workloads of berth.service. Its workloads run as root.
# An empty allow means this host only.
ranges:
  - name: default
    ports: 7000-8000
    allow: []
  - name: sidecar
    ports: 21000-21255
    allow: []
