# Install this chart once in a cluster, in a namespace of its own.

# The ranges, as in berth.yaml. For example:
#   - name: game
#     ports: 7000-7099
#     allow: [any]
#   - name: tools
#     ports: 7100-7199
#     allow: [10.0.0.0/8]
#     namespaces: [games]
ranges: []
# Remove the ranges and service policies that these values do not list. With
# no ranges at all, nothing is applied or removed.
prune: true
# Service policies of the mesh, as in berth.yaml.
services: []

# No image is published: build the Dockerfile, push the image, and name it here
# (see docs/kubernetes.md). The tag defaults to the chart's appVersion.
image:
  repository: berth
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

logLevel: info
logFormat: text

# Without an existingSecret, the chart makes one, and keeps it across upgrades
# by looking it up. "helm template" and Argo CD cannot look up: give them both.
tokens:
  # With the keys admin, kube and agent: three random strings of 32 characters or more.
  existingSecret: ""
tls:
  # With the keys ca.crt, tls.crt and tls.key, valid for berth.NAMESPACE.svc.
  existingSecret: ""
  # Further host names for the certificate that the chart makes at its install.
  extraHosts: []

server:
  # More than one needs an external etcd.
  replicas: 1
  # The volume of the embedded etcd. An uninstall keeps it.
  persistence:
    size: 10Gi
    storageClass: ""
    existingClaim: ""
  etcd:
    # URLs of an external etcd, in place of the embedded one.
    endpoints: []
    prefix: ""
    # A Secret with etcd's ca.crt.
    caSecret: ""
    # A Secret with a client's tls.crt and tls.key.
    clientSecret: ""
    # A Secret with a username and a password.
    userSecret: ""
  service:
    type: ClusterIP
    annotations: {}
  # Serve DNS on port 4753. It needs no token, so any Pod can look up any service.
  dns: false
  extraArgs: []
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

# berth-kube: the webhooks and controllers.
kube:
  replicas: 2
  extraArgs: []
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

# The agents keep each node's firewall and forwarding. Without them nothing is
# filtered, and only Pods with hostNetwork can be reached at their ports.
agent:
  enabled: true
  # Where an agent keeps its node's last state, for a reboot or a restore.
  dataDir: /var/lib/berth/agent
  extraArgs: []
  resources:
    requests: {cpu: 20m, memory: 32Mi}
  nodeSelector: {}
  tolerations:
    - operator: Exists
  priorityClassName: ""
