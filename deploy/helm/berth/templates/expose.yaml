{{- /* How people reach the API and the page. Neither way leads to xDS or DNS. */}}
{{- with .Values.server.loadBalancer }}
{{- if .enabled }}
{{- if not .sourceRanges }}
{{- fail "server.loadBalancer needs sourceRanges; list your networks, or write [0.0.0.0/0] for anyone" }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "berth.metadata" (list $ "server" "berth-api" .annotations) | nindent 2 }}
spec:
  type: LoadBalancer
  {{- with .className }}
  loadBalancerClass: {{ quote . }}
  {{- end }}
  loadBalancerSourceRanges: {{ toJson .sourceRanges }}
  allocateLoadBalancerNodePorts: {{ .nodePorts }}
  # The server must see the caller's own address, for "berth allow --from me".
  externalTrafficPolicy: Local
  selector:
    {{- include "berth.selector" "server" | nindent 4 }}
  ports:
    # Under the name "https", the ServiceMonitor would scrape each server twice.
    - {name: api, port: 443, targetPort: https}
{{- end }}
{{- end }}
{{- with .Values.server.ingress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- $https := dict "nginx.ingress.kubernetes.io/backend-protocol" "HTTPS" }}
  {{- include "berth.metadata" (list $ "server" "berth" (merge (dict) (.annotations | default dict) $https)) | nindent 2 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: [{{ required "server.ingress needs a host" .host | quote }}]
      {{- with .tlsSecret }}
      secretName: {{ quote . }}
      {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - {path: /, pathType: Prefix, backend: {service: {name: berth, port: {name: https}}}}
{{- end }}
{{- end }}
