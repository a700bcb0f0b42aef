# Only berth-kube talks to Kubernetes. The server and the agents have no credentials for it.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "berth.metadata" (list . "kube" "berth-kube") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-kube
  labels:
    {{- include "berth.labels" (list . "kube") | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods, nodes, namespaces]
    verbs: [get, list, watch]
  - apiGroups: [agones.dev]
    resources: [gameservers]
    verbs: [get, list, watch]
  - apiGroups: [""]
    # For the startup taint, the ranges' capacity and the readiness gate.
    resources: [nodes, nodes/status, pods/status]
    verbs: [patch]
  - apiGroups: [berth.dev]
    resources: [portranges]
    verbs: [list, create, update, delete]
  - apiGroups: [berth.dev]
    resources: [portranges/status]
    verbs: [patch]
  # It is made by server-side apply, for which "create" can be limited to a name.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [portranges.berth.dev]
    verbs: [create, patch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [berth-kube]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: berth-kube
  labels:
    {{- include "berth.labels" (list . "kube") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-kube}
subjects:
  - {kind: ServiceAccount, name: berth-kube, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "berth.metadata" (list . "kube" "berth-kube") | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [berth-kube]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [berth]
    verbs: [get]
  # Leader election.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [berth-kube]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "berth.metadata" (list . "kube" "berth-kube") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: berth-kube}
subjects:
  - {kind: ServiceAccount, name: berth-kube, namespace: {{ .Release.Namespace | quote }}}
