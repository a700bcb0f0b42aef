{{/* The template of a server's Pod. Takes (list $ IS_THE_FIRST). */}}
{{- define "berth.serverPod" -}}
{{- $root := index . 0 -}}
{{- $first := index . 1 -}}
{{- $server := $root.Values.server -}}
{{- $etcd := $server.etcd -}}
{{- $embedded := not $etcd.endpoints -}}
{{- with $root -}}
metadata:
  {{- include "berth.podMetadata" (list . "server") | nindent 2 }}
spec:
  {{- if and $embedded $first }}
  hostname: berth-0
  subdomain: berth-servers
  {{- end }}
  automountServiceAccountToken: false
  {{- include "berth.pod" (list . $server "system-cluster-critical") | nindent 2 }}
  {{- include "berth.unprivilegedPod" . | nindent 2 }}
  {{- if not .Values.server.affinity }}
  {{- include "berth.spread" "server" | nindent 2 }}
  {{- end }}
  containers:
    - name: server
      {{- include "berth.container" (list .) | nindent 6 }}
      command: [berth, server]
      args:
        - --listen=:4780
        - --xds-listen=:4781
        - --dns-listen={{ ternary ":4753" "off" $server.dns }}
        - --token-file=/etc/berth/admin.token
        - --tls-cert=/etc/berth/tls.crt
        - --tls-key=/etc/berth/tls.key
        {{- if $embedded }}
        - --data=/data/berth
        {{- $peers := list }}
        {{- range until (int $server.replicas | max 1 | int) }}
        {{- $peers = append $peers (printf "berth-%d.berth-servers.%s.svc" . $root.Release.Namespace) }}
        {{- end }}
        - --peers={{ join "," $peers }}
        {{- else }}
        - {{ printf "--etcd=%s" (join "," $etcd.endpoints) | quote }}
        {{- end }}
        {{- with $etcd.prefix }}
        - {{ printf "--etcd-prefix=%s" . | quote }}
        {{- end }}
        {{- if $etcd.caSecret }}
        - --etcd-ca-file=/etc/etcd-ca/ca.crt
        {{- end }}
        {{- if $etcd.clientSecret }}
        - --etcd-cert-file=/etc/etcd-client/tls.crt
        - --etcd-key-file=/etc/etcd-client/tls.key
        {{- end }}
        {{- if $etcd.userSecret }}
        - --etcd-user=$(ETCD_USER)
        {{- end }}
        {{- include "berth.args" (list . $server) | nindent 8 }}
      env:
        # For "kubectl exec deploy/berth -- berth claims".
        {{- include "berth.clientEnv" (list . "admin") | nindent 8 }}
        {{- with $etcd.userSecret }}
        - name: ETCD_USER
          valueFrom: {secretKeyRef: {name: {{ . }}, key: username}}
        - name: BERTH_ETCD_PASSWORD
          valueFrom: {secretKeyRef: {name: {{ . }}, key: password}}
        {{- end }}
      ports:
        - {name: https, containerPort: 4780}
        - {name: xds, containerPort: 4781}
      startupProbe:
        httpGet: {scheme: HTTPS, port: https, path: /healthz}
        periodSeconds: 1
        failureThreshold: 300
      livenessProbe:
        httpGet: {scheme: HTTPS, port: https, path: /healthz}
        timeoutSeconds: 5
      readinessProbe:
        httpGet: {scheme: HTTPS, port: https, path: /readyz}
        periodSeconds: 2
        timeoutSeconds: 5
      resources:
        {{- toYaml $server.resources | nindent 8 }}
      volumeMounts:
        - {name: secrets, mountPath: /etc/berth, readOnly: true}
        {{- if $embedded }}
        - {name: data, mountPath: /data}
        {{- end }}
        {{- if $etcd.caSecret }}
        - {name: etcd-ca, mountPath: /etc/etcd-ca, readOnly: true}
        {{- end }}
        {{- if $etcd.clientSecret }}
        - {name: etcd-client, mountPath: /etc/etcd-client, readOnly: true}
        {{- end }}
  volumes:
    {{- include "berth.secretsVolume" (list . (list "admin") (list "ca.crt" "tls.crt" "tls.key")) | nindent 4 }}
    {{- if and $embedded $first }}
    - name: data
      {{- if $server.persistence.enabled }}
      persistentVolumeClaim: {claimName: {{ $server.persistence.existingClaim | default "berth" }}}
      {{- else }}
      emptyDir: {}
      {{- end }}
    {{- end }}
    {{- with $etcd.caSecret }}
    - name: etcd-ca
      secret: {secretName: {{ . }}, items: [{key: ca.crt, path: ca.crt}]}
    {{- end }}
    {{- with $etcd.clientSecret }}
    - name: etcd-client
      secret: {secretName: {{ . }}}
    {{- end }}
{{- end }}
{{- end }}

{{/* The spec of a server's PersistentVolumeClaim. Takes server.persistence. */}}
{{- define "berth.serverVolume" -}}
accessModes: [ReadWriteOnce]
{{- with .storageClass }}
storageClassName: {{ . }}
{{- end }}
resources:
  requests: {storage: {{ .size }}}
{{- end }}

{{/*
Fails where a server's volume could never be made, since its Pod would only
stay Pending. Without a cluster to ask, as under "helm template", it cannot tell.
*/}}
{{- define "berth.checkStorage" -}}
{{- $volume := .Values.server.persistence }}
{{- $found := or (not (lookup "v1" "Namespace" "" "kube-system")) (lookup "v1" "PersistentVolumeClaim" .Release.Namespace (ternary "berth" "data-berth-1" (le (int .Values.server.replicas) 1))) }}
{{- range (lookup "storage.k8s.io/v1" "StorageClass" "" "").items }}
  {{- $isDefault := eq (get (.metadata.annotations | default dict) "storageclass.kubernetes.io/is-default-class") "true" }}
  {{- $found = or $found (ternary $isDefault (eq .metadata.name $volume.storageClass) (not $volume.storageClass)) }}
{{- end }}
{{- range (lookup "v1" "PersistentVolume" "" "").items }}
  {{- $found = or $found (and (ne (toString .status.phase) "Bound") (eq (.spec.storageClassName | default "") $volume.storageClass)) }}
{{- end }}
{{- if and (not $found) $volume.storageClass }}
{{- fail (printf "this cluster has no StorageClass %s; correct server.persistence.storageClass" $volume.storageClass) }}
{{- else if not $found }}
{{- fail "this cluster has no default StorageClass, so no server would get its volume; set server.persistence.storageClass, or for a single server server.persistence.enabled=false" }}
{{- end }}
{{- end }}
