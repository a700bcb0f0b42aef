{{- if and .Values.tls.existingSecret .Values.tls.extraHosts }}
{{- fail "tls.extraHosts is for the certificate that the chart makes; with tls.existingSecret, put those hosts into your own" }}
{{- end }}
{{- $_ := include "berth.secretsChecksum" . }}
{{- with .berthSecrets.tokens }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "berth.metadata" (list $ "server" "berth-tokens") | nindent 2 }}
data:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .berthSecrets.tls }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  {{- include "berth.metadata" (list $ "server" "berth-tls") | nindent 2 }}
data:
  {{- toYaml . | nindent 2 }}
{{- end }}
