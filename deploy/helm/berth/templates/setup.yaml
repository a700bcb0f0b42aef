{{- $_ := include "berth.checkRanges" . }}
{{- if and .Values.services (not .Values.ranges) }}
{{- fail "services are applied along with the ranges, and there are none; add a range for the sidecars" }}
{{- end }}
{{- $tokens := dict "kube" (list "--role=adapter") }}
{{- if .Values.agent.enabled }}
{{- $_ := set $tokens "agent" (list "--role=node" "--node=*") }}
{{- end }}
{{- $checksum := list .Values .Chart.Version .Release.Revision (include "berth.secretsChecksum" .) | toJson | sha256sum | trunc 10 }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "berth.metadata" (list . "setup" "berth") | nindent 2 }}
data:
  berth.yaml: |
    {{- dict "ranges" .Values.ranges "services" .Values.services | toYaml | nindent 4 }}
---
# Creates the tokens and applies the ranges. It is no hook, because those run
# only once the Pods are ready. A Job cannot change, so each change names a new one.
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "berth.metadata" (list . "setup" (printf "berth-setup-%s" $checksum)) | nindent 2 }}
spec:
  backoffLimit: 100
  template:
    metadata:
      labels:
        {{- include "berth.labels" (list . "setup") | nindent 8 }}
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      {{- include "berth.pod" (list . .Values.server) | nindent 6 }}
      {{- include "berth.unprivilegedPod" . | nindent 6 }}
      {{- if .Values.ranges }}
      # The ranges go first: an agent that met an empty server would stop filtering.
      initContainers:
        - name: ranges
          {{- include "berth.container" (list .) | nindent 10 }}
          command: [berth, apply]
          args: [--file=/config/berth.yaml, --prune={{ .Values.prune }}]
          env:
            {{- include "berth.clientEnv" (list . "admin") | nindent 12 }}
          volumeMounts:
            - {name: secrets, mountPath: /etc/berth, readOnly: true}
            - {name: config, mountPath: /config, readOnly: true}
      {{- end }}
      containers:
        {{- range $name, $role := $tokens }}
        - name: {{ $name }}-token
          {{- include "berth.container" (list $) | nindent 10 }}
          command: [berth, token, create, {{ $name }}]
          args: {{ append $role (printf "--secret-file=/etc/berth/%s.token" $name) | toJson }}
          env:
            {{- include "berth.clientEnv" (list $ "admin") | nindent 12 }}
          volumeMounts:
            - {name: secrets, mountPath: /etc/berth, readOnly: true}
        {{- end }}
      volumes:
        {{- include "berth.secretsVolume" (list . (keys $tokens | concat (list "admin") | sortAlpha) (list "ca.crt")) | nindent 8 }}
        - name: config
          configMap: {name: berth}
