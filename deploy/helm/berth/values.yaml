# Install this chart once in a cluster, in a namespace of its own.

# Named sources, for ranges and for a port's own allow. For example:
#   office: [10.1.0.0/24, "fd01::/64"]
#   home: {dns: home.example.net}
#   cdn: {url: "https://cdn.example/ips", every: 1h}
#   vpn: {interface: tailscale0}
sources: {}
# Ranges, as in berth.yaml. berth-kube keeps a PortRange for each. For example:
#   - name: game
#     ports: 7000-7099
#     allow: [any]
#   - name: tools
#     ports: 7100-7199
#     allow: [10.0.0.0/8]
#     namespaces: [games]
ranges: []
# Delete the PortRange of a range that is no longer listed, and the service
# policies that are not listed. With no ranges at all, nothing is removed.
prune: true
# Service policies of the mesh, as in berth.yaml.
services: []

# How people sign in, and their roles, as in berth.yaml. For example:
#   issuer: https://id.example.com
#   url: https://berth.example.com
#   clientID: berth
#   clientSecretFile: client-secret
#   groups: [{name: developers, role: access, ranges: [tools]}]
signIn: {}
# A Secret whose keys are the files that signIn names.
signInSecret: ""
# Addresses and CIDRs whose X-Forwarded-For says who is calling, such as an
# Ingress controller's. With prune, this and signIn are removed when empty.
trustedProxies: []

# No image is published: push that of "make dist", and name it here
# (see docs/kubernetes.md). The tag defaults to the chart's appVersion.
image:
  repository: berth
  tag: ""
  pullPolicy: IfNotPresent
  # The names of Secrets with the registry's credentials, such as [registry].
  pullSecrets: []

# Labels for every object.
commonLabels: {}

metrics:
  # Let all three parts be scraped: the agents then listen on agent.metricsPort,
  # and the key "metrics" of the tokens' Secret is a reader token for the servers.
  enabled: false
  # These two need the Prometheus Operator's CRDs.
  serviceMonitor: {enabled: false, interval: 30s, labels: {}}
  prometheusRule: {enabled: false, labels: {}}

uninstall:
  # An uninstall ends each node's forwards. With false it also removes the ranges'
  # rules, which opens their ports to anyone. Upgrade with this before you uninstall.
  keepGuards: true
  # Let "helm template" render the hooks that do this. Set it only for a tool that
  # runs post-delete hooks as such, as Argo CD does.
  inTemplate: false

logLevel: info
logFormat: text

# Without an existingSecret, the chart makes one, and keeps it across upgrades
# by looking it up. "helm template" and Argo CD cannot look up: give them both.
tokens:
  # With the keys admin, kube and agent: three random strings of 32 characters or more.
  # With metrics.enabled, also a fourth: metrics.
  existingSecret: ""
tls:
  # With the keys ca.crt, tls.crt and tls.key, valid for berth.NAMESPACE.svc.
  existingSecret: ""
  # Further host names and addresses for the certificate that the chart makes.
  # A change makes a new one, from the same CA.
  extraHosts: []

server:
  # 1, or 3 so that any one can fail. With an external etcd, any number.
  replicas: 1
  # Each server's volume, for the embedded etcd. An uninstall keeps them.
  persistence:
    # Without a volume, a new server gets its data back from the cluster and the agents.
    enabled: true
    size: 10Gi
    storageClass: ""
    # For the first server.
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
  # The Service for the cluster's own parts and proxies. It has xDS too.
  service:
    type: ClusterIP
    annotations: {}
  # A Service berth-api for people, with only the API and the page, on port 443.
  # Put its name or address into tls.extraHosts.
  loadBalancer:
    enabled: false
    # Required: the CIDRs that may connect.
    sourceRanges: []
    # For a load balancer that sends to nodes' ports, as AWS's does to instances.
    # Whoever reaches such a port gets round sourceRanges.
    nodePorts: false
    className: ""
    annotations: {}
  # The same through an Ingress. Its controller must speak HTTPS to the server,
  # and takes source ranges in annotations of its own.
  ingress:
    enabled: false
    host: ""
    className: ""
    # A Secret with the host's certificate. Empty means the controller's default.
    tlsSecret: ""
    annotations: {}
  # Serve DNS on port 4753. It needs no token, so any Pod can look up any service.
  dns: false
  extraArgs: []
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  nodeSelector: {}
  tolerations: []
  # Empty means system-cluster-critical, so that no workload displaces it.
  priorityClassName: ""
  # Of its objects, and of its Pods.
  labels: {}
  annotations: {}
  podLabels: {}
  podAnnotations: {}
  affinity: {}
  topologySpreadConstraints: []

# berth-kube: the webhooks and controllers.
kube:
  replicas: 2
  # A private GKE cluster lets the API server reach only ports 443 and 10250.
  webhookPort: 9443
  metricsPort: 8080
  # For an API server that cannot reach Pods' addresses, as on EKS with another CNI.
  hostNetwork: false
  extraArgs: []
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  nodeSelector: {}
  tolerations: []
  # Empty means system-cluster-critical, so that no workload displaces it.
  priorityClassName: ""
  # Of its objects, and of its Pods.
  labels: {}
  annotations: {}
  podLabels: {}
  podAnnotations: {}
  affinity: {}
  topologySpreadConstraints: []

# berth-cloud keeps the cloud's firewall in step (see docs/cloud.md).
cloud:
  # Without any, it does not run. For example:
  #   [aws, --security-group=sg-0123456789abcdef0, --region=eu-north-1]
  #   [gcp, --project=games, --network=default, --target-tag=berth-node, --cluster=prod]
  args: []
  # Of the service account berth-cloud, to tie it to a role of the cloud's.
  serviceAccountAnnotations: {}
  # Or a Secret with keys. It is mounted at /etc/berth-cloud, for env to name its files.
  credentialsSecret: ""
  env: []
  resources:
    requests: {cpu: 10m, memory: 64Mi}
  nodeSelector: {}
  tolerations: []
  # Empty means system-cluster-critical, since only it ends a grant's rule.
  priorityClassName: ""
  # Of its objects, and of its Pod.
  labels: {}
  annotations: {}
  podLabels: {}
  podAnnotations: {}
  affinity: {}

# The agents keep each node's firewall and forwarding. Without them nothing is
# filtered, and only Pods with hostNetwork can be reached at their ports.
agent:
  enabled: true
  # Give a node capacity, and let a Pod become Ready, only once the node's agent
  # has confirmed the rules, and taint a node that has lost its agent. Under Cilium
  # no agent confirms them.
  required: true
  # With required, keep a Pod with a hostPort in a range, or with ports on its node's
  # network, from starting before the rules are loaded. It mounts a hostPath for that.
  holdPods: true
  # Where the container runtime records which Pod has which address. With "", a
  # port may lead to another Pod while the server or berth-kube is down.
  cniResults: /var/lib/cni/results
  # How many agents an upgrade replaces at a time: a number, or one such as 10%.
  # It stops at those that do not become ready.
  maxUnavailable: 1
  metricsPort: 4782
  # Where an agent keeps its node's last state, for a reboot or a restore.
  dataDir: /var/lib/berth/agent
  extraArgs: []
  resources:
    requests: {cpu: 20m, memory: 32Mi}
  nodeSelector: {}
  tolerations:
    - operator: Exists
  # Empty means system-node-critical, so that no workload displaces it.
  priorityClassName: ""
  # Of its objects, and of its Pods.
  labels: {}
  annotations: {}
  podLabels: {}
  podAnnotations: {}
  affinity: {}
