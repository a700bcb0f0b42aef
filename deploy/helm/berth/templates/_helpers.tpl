{{/* Objects have fixed names: a cluster has one Berth, and berth-kube finds its own by name. */}}

{{/* The selector of a component. */}}
{{- define "berth.selector" -}}
app.kubernetes.io/name: berth
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes (list $ COMPONENT [MORE_LABELS]). The chart's own win, since selectors rest on them. */}}
{{- define "berth.labels" -}}
{{- $root := index . 0 -}}
{{- $own := include "berth.selector" (index . 1) | fromYaml -}}
{{- $_ := set $own "app.kubernetes.io/instance" $root.Release.Name -}}
{{- $_ := set $own "app.kubernetes.io/version" $root.Chart.AppVersion -}}
{{- $_ := set $own "app.kubernetes.io/managed-by" $root.Release.Service -}}
{{- $part := get $root.Values (index . 1) | default dict -}}
{{- merge $own (index (append . dict) 2 | default dict) ($part.labels | default dict) ($root.Values.commonLabels | default dict) | toYaml -}}
{{- end }}

{{/* The metadata of a namespaced object. Takes (list $ COMPONENT NAME [MORE_ANNOTATIONS [MORE_LABELS]]). */}}
{{- define "berth.metadata" -}}
{{- $root := index . 0 -}}
{{- $args := concat . (list dict dict) -}}
{{- $part := get $root.Values (index . 1) | default dict -}}
name: {{ index . 2 }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "berth.labels" (list $root (index . 1) (index $args 4)) | nindent 2 }}
{{- with merge (dict) (index $args 3 | default dict) ($part.annotations | default dict) }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* The metadata of a component's Pods. Takes (list $ COMPONENT). */}}
{{- define "berth.podMetadata" -}}
{{- $root := index . 0 -}}
{{- $part := get $root.Values (index . 1) -}}
labels:
  {{- include "berth.labels" (append . $part.podLabels) | nindent 2 }}
annotations:
  {{- merge (dict "checksum/secrets" (include "berth.secretsChecksum" $root)) ($part.podAnnotations | default dict) | toYaml | nindent 2 }}
{{- end }}

{{/* What every Pod has. Takes (list $ VALUES_OF_THE_COMPONENT [DEFAULT_PRIORITY_CLASS]). */}}
{{- define "berth.pod" -}}
{{- $values := index . 1 -}}
enableServiceLinks: false
nodeSelector:
  {{- merge (dict) ($values.nodeSelector | default dict) (dict "kubernetes.io/os" "linux") | toYaml | nindent 2 }}
tolerations:
  {{- /* It takes all three parts to remove this taint. */}}
  {{- append ($values.tolerations | default list) (dict "key" "berth.dev/unguarded" "operator" "Exists") | toYaml | nindent 2 }}
{{- with $values.affinity }}
affinity:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $values.topologySpreadConstraints }}
topologySpreadConstraints:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $values.priorityClassName | default (index (append . "") 2) }}
priorityClassName: {{ . }}
{{- end }}
{{- with (index . 0).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "berth.unprivilegedPod" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Keeps the replicas of a component on different nodes and in different zones, where it can. An affinity in the values replaces it. */}}
{{- define "berth.spread" -}}
affinity:
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
      - weight: 100
        podAffinityTerm:
          topologyKey: {{ . }}
          labelSelector:
            matchLabels:
              {{- include "berth.selector" $ | nindent 14 }}
      {{- end }}
{{- end }}

{{/* What every container has. Takes (list $ CAPABILITY...). */}}
{{- define "berth.container" -}}
{{- $root := first . -}}
image: {{ printf "%s:%s" $root.Values.image.repository ($root.Values.image.tag | default $root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    {{- with rest . }}
    add: {{ toJson . }}
    {{- end }}
{{- end }}

{{/* The last arguments of a long-running program. Takes (list $ VALUES_OF_THE_COMPONENT). */}}
{{- define "berth.args" -}}
- --log-level={{ (index . 0).Values.logLevel }}
- --log-format={{ (index . 0).Values.logFormat }}
{{- range (index . 1).extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}

{{/* How a client reaches the servers. Takes (list $ TOKEN). */}}
{{- define "berth.clientEnv" -}}
- {name: BERTH_SERVER, value: "https://berth.{{ (index . 0).Release.Namespace }}.svc:4780"}
- {name: BERTH_CA_FILE, value: /etc/berth/ca.crt}
- {name: BERTH_TOKEN_FILE, value: /etc/berth/{{ index . 1 }}.token}
{{- end }}

{{/* A volume with only the secrets that a Pod needs. Takes (list $ TOKENS TLS_KEYS). */}}
{{- define "berth.secretsVolume" -}}
{{- $values := (index . 0).Values -}}
- name: secrets
  projected:
    defaultMode: 0440
    sources:
      - secret:
          name: {{ $values.tokens.existingSecret | default "berth-tokens" }}
          items:
            {{- range index . 1 }}
            - {key: {{ . }}, path: {{ . }}.token}
            {{- end }}
      - secret:
          name: {{ $values.tls.existingSecret | default "berth-tls" }}
          items:
            {{- range index . 2 }}
            - {key: {{ . }}, path: {{ . }}}
            {{- end }}
{{- end }}

{{/* Where an agent keeps its state on the node. */}}
{{- define "berth.agentVolumes" -}}
- name: data
  hostPath: {path: {{ .Values.agent.dataDir | quote }}, type: DirectoryOrCreate}
# The state in it must last as long as the kernel's table: across Pods, until a reboot.
- name: run
  hostPath: {path: /run/berth-agent, type: DirectoryOrCreate}
{{- end }}

{{/*
Finds or makes the secrets, once for all templates, into $.berthSecrets. It
prints their checksum, which restarts the Pods when they change.
*/}}
{{- define "berth.secretsChecksum" -}}
{{- if not (hasKey . "berthSecrets") }}
  {{- $tokens := dict }}
  {{- if not .Values.tokens.existingSecret }}
    {{- $found := (lookup "v1" "Secret" .Release.Namespace "berth-tokens").data | default dict }}
    {{- range concat (list "admin" "kube" "agent") (ternary (list "metrics") list .Values.metrics.enabled) }}
      {{- $_ := set $tokens . (get $found . | default (randAlphaNum 40 | b64enc)) }}
    {{- end }}
  {{- end }}
  {{- $tls := dict }}
  {{- if not .Values.tls.existingSecret }}
    {{- $tls = (lookup "v1" "Secret" .Release.Namespace "berth-tls").data | default dict }}
    {{- $extra := .Values.tls.extraHosts | default list | uniq | sortAlpha }}
    {{- if or (not $tls) (ne (get $tls "extraHosts" | b64dec) (join "," $extra)) }}
      {{- $host := printf "berth.%s.svc" .Release.Namespace }}
      {{- $names := list $host (printf "%s.cluster.local" $host) "localhost" }}
      {{- $addresses := list "127.0.0.1" }}
      {{- range $extra }}
        {{- if regexMatch "^[0-9.]+$|:" . }}
          {{- $addresses = append $addresses . }}
        {{- else }}
          {{- $names = append $names . }}
        {{- end }}
      {{- end }}
      {{- /* The CA's key is kept, so that a new certificate needs no new CA. No Pod mounts it. */}}
      {{- $ca := "" }}
      {{- if hasKey $tls "ca.key" }}
        {{- $ca = buildCustomCert (get $tls "ca.crt") (get $tls "ca.key") }}
      {{- else }}
        {{- $ca = genCA "Berth server CA" 3650 }}
      {{- end }}
      {{- $cert := genSignedCert "berth" $addresses $names 3650 $ca }}
      {{- $tls = dict "ca.crt" (b64enc $ca.Cert) "ca.key" (b64enc $ca.Key) "tls.crt" (b64enc $cert.Cert) "tls.key" (b64enc $cert.Key) }}
      {{- with $extra }}
        {{- $_ := set $tls "extraHosts" (join "," . | b64enc) }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- $_ := set . "berthSecrets" (dict "tokens" $tokens "tls" $tls) }}
{{- end }}
{{- toJson .berthSecrets | sha256sum }}
{{- end }}
