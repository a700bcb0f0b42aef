{{- $server := .Values.server }}
{{- $etcd := $server.etcd }}
{{- $embedded := not $etcd.endpoints }}
{{- if and $server.persistence.existingClaim (not $server.persistence.enabled) }}
{{- fail "server.persistence has an existingClaim but is not enabled; remove one of the two" }}
{{- end }}
{{- $three := and $embedded (gt (int $server.replicas) 1) }}
{{- if and $three (ne (int $server.replicas) 3) }}
{{- fail "with the embedded etcd, server.replicas is 1 or 3; for another number, set server.etcd.endpoints" }}
{{- end }}
{{- if and $three (not $server.persistence.enabled) }}
{{- fail "three servers need their volumes, or two that restart together would stop all changes; set server.persistence.enabled" }}
{{- end }}
{{- if and $embedded $server.persistence.enabled (or $three (not $server.persistence.existingClaim)) }}
{{- include "berth.checkStorage" . }}
{{- end }}
{{- if and $embedded (or $etcd.prefix $etcd.caSecret $etcd.clientSecret $etcd.userSecret) }}
{{- fail "server.etcd has settings but no endpoints; add them, or remove the settings to use the embedded etcd" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "berth.metadata" (list . "server" "berth") | nindent 2 }}
spec:
  replicas: {{ ternary 1 $server.replicas $three }}
  strategy:
    type: {{ ternary "Recreate" "RollingUpdate" $embedded }}
    {{- if not $embedded }}
    # Left to its default, this could not be removed on a change to the embedded etcd.
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 25%}
    {{- end }}
  selector:
    matchLabels:
      {{- include "berth.selector" "server" | nindent 6 }}
  template:
    {{- include "berth.serverPod" (list . true) | nindent 4 }}
{{- if $three }}
---
# The first server stays a Deployment, since a StatefulSet cannot take over its volume.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "berth.metadata" (list . "server" "berth") | nindent 2 }}
spec:
  replicas: 2
  ordinals: {start: 1}
  serviceName: berth-servers
  # None is ready without a second.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "berth.selector" "server" | nindent 6 }}
  template:
    {{- include "berth.serverPod" (list . false) | nindent 4 }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        {{- include "berth.serverVolume" $server.persistence | nindent 8 }}
{{- end }}
{{- if gt (int $server.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "berth.metadata" (list . "server" "berth") | nindent 2 }}
spec:
  minAvailable: {{ sub $server.replicas 1 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "berth.selector" "server" | nindent 6 }}
{{- end }}
{{- if $embedded }}
---
# It gives each server the name at which the others reach it.
apiVersion: v1
kind: Service
metadata:
  {{- include "berth.metadata" (list . "server" "berth-servers") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "berth.selector" "server" | nindent 4 }}
  ports:
    - {name: peers, port: 4783}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "berth.metadata" (list . "server" "berth" $server.service.annotations) | nindent 2 }}
spec:
  type: {{ $server.service.type }}
  selector:
    {{- include "berth.selector" "server" | nindent 4 }}
  ports:
    - {name: https, port: 4780, targetPort: https}
    - {name: xds, port: 4781, targetPort: xds}
    {{- if $server.dns }}
    - {name: dns, port: 4753, protocol: UDP}
    - {name: dns-tcp, port: 4753, protocol: TCP}
    {{- end }}
{{- if and $embedded $server.persistence.enabled (not $server.persistence.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "berth.metadata" (list . "server" "berth" (dict "helm.sh/resource-policy" "keep")) | nindent 2 }}
spec:
  {{- include "berth.serverVolume" $server.persistence | nindent 2 }}
{{- end }}
