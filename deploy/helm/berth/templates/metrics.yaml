{{- $metrics := .Values.metrics }}
{{- $monitor := $metrics.serviceMonitor }}
{{- $rules := $metrics.prometheusRule }}
{{- if and (or $monitor.enabled $rules.enabled) (not $metrics.enabled) }}
{{- fail "metrics.serviceMonitor and metrics.prometheusRule need metrics.enabled; set it" }}
{{- end }}
{{- if and $metrics.enabled .Values.agent.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "berth.metadata" (list . "agent" "berth-agent") | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "berth.selector" "agent" | nindent 4 }}
  ports:
    - {name: metrics, port: {{ .Values.agent.metricsPort }}, targetPort: metrics}
{{- end }}
{{- if $monitor.enabled }}
---
# A job has its Service's name, and the alert rules expect the servers' to be "berth".
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "berth.metadata" (list . "metrics" "berth" dict $monitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: berth
  endpoints:
    - port: https
      scheme: https
      interval: {{ $monitor.interval }}
      authorization:
        credentials: {name: {{ .Values.tokens.existingSecret | default "berth-tokens" }}, key: metrics}
      tlsConfig:
        serverName: berth.{{ .Release.Namespace }}.svc
        ca:
          secret: {name: {{ .Values.tls.existingSecret | default "berth-tls" }}, key: ca.crt}
    - port: metrics
      interval: {{ $monitor.interval }}
{{- end }}
{{- if $rules.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "berth.metadata" (list . "metrics" "berth" dict $rules.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
