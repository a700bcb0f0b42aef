{{- /*
These exist only during an uninstall, once the rest is deleted. The DaemonSet retires
each node's agent. The Job waits for it, and clears what berth-kube has put on objects.
"helm template" can look nothing up, and leaves them out: kubectl and kustomize know
no hooks, and would run them at once.
*/}}
{{- if or .Values.uninstall.inTemplate (lookup "v1" "Namespace" "" "kube-system") }}
{{- $hook := dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "berth.metadata" (list . "cleanup" "berth-uninstall" $hook) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-uninstall
  labels:
    {{- include "berth.labels" (list . "cleanup") | nindent 4 }}
  annotations:
    {{- toYaml $hook | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods, nodes]
    verbs: [list]
  - apiGroups: [""]
    resources: [nodes, nodes/status]
    verbs: [patch]
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [berth-uninstall]
    verbs: [get]
  - apiGroups: [berth.dev]
    resources: [portranges]
    verbs: [list, update]
  - apiGroups: [berth.dev]
    resources: [portranges/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: berth-uninstall
  labels:
    {{- include "berth.labels" (list . "cleanup") | nindent 4 }}
  annotations:
    {{- toYaml $hook | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-uninstall}
subjects:
  - {kind: ServiceAccount, name: berth-uninstall, namespace: {{ .Release.Namespace | quote }}}
{{- if .Values.agent.enabled }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "berth.metadata" (list . "retire" "berth-uninstall" $hook) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "berth.selector" "retire" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "berth.labels" (list . "retire") | nindent 8 }}
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      {{- /* The quota that GKE wants for a critical priority is gone by now. */}}
      {{- include "berth.pod" (list . .Values.agent) | nindent 6 }}
      securityContext:
        runAsUser: 0
        seccompProfile: {type: RuntimeDefault}
        seLinuxOptions: {type: spc_t}
      initContainers:
        - name: retire
          {{- include "berth.container" (list . "NET_ADMIN") | nindent 10 }}
          command: [berth, agent, retire]
          args: [--node=$(NODE_NAME), --data=/data, --unguarded={{ not .Values.uninstall.keepGuards }}]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: BERTH_RUN_DIR, value: /run/berth}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: run, mountPath: /run/berth}
      containers:
        - name: idle
          {{- include "berth.container" (list .) | nindent 10 }}
          command: [berth-kube, idle]
      volumes:
        {{- include "berth.agentVolumes" . | nindent 8 }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "berth.metadata" (list . "cleanup" "berth-uninstall" (merge (dict "helm.sh/hook-weight" "1") $hook)) | nindent 2 }}
spec:
  backoffLimit: 0
  template:
    metadata:
      labels:
        {{- include "berth.labels" (list . "cleanup") | nindent 8 }}
    spec:
      restartPolicy: Never
      serviceAccountName: berth-uninstall
      {{- include "berth.pod" (list . (pick .Values.kube "nodeSelector" "tolerations")) | nindent 6 }}
      {{- include "berth.unprivilegedPod" . | nindent 6 }}
      containers:
        - name: cleanup
          {{- include "berth.container" (list .) | nindent 10 }}
          command: [berth-kube, uninstall, --namespace={{ .Release.Namespace }}]
{{- end }}
