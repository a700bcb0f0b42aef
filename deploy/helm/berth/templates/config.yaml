{{- $_ := include "berth.checkRanges" . }}
# berth-kube keeps a PortRange for each of these ranges. The chart cannot make
# them itself: Helm installs no CRD at an upgrade, and refuses objects without one.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "berth.metadata" (list . "kube" "berth") | nindent 2 }}
data:
  prune: {{ .Values.prune | quote }}
  berth.yaml: |
    {{- dict "ranges" .Values.ranges "services" .Values.services | toYaml | nindent 4 }}
    {{- with .Values.sources }}
    {{- dict "sources" . | toYaml | nindent 4 }}
    {{- end }}
  {{- $settings := dict }}
  {{- with .Values.trustedProxies }}
  {{- $_ := set $settings "trustedProxies" . }}
  {{- end }}
  {{- with .Values.signIn }}
  {{- $_ := set $settings "signIn" . }}
  {{- if and (or .clientSecretFile .caFile) (not $.Values.signInSecret) }}
  {{- fail "signIn.clientSecretFile and signIn.caFile are keys of a Secret; name it in signInSecret" }}
  {{- end }}
  {{- end }}
  settings.yaml: |
    {{- toYaml $settings | nindent 4 }}
