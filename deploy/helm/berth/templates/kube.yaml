{{- $kube := .Values.kube }}
{{- $webhookPort := $kube.webhookPort | int }}
{{- $metricsPort := $kube.metricsPort | int }}
{{- if and $kube.hostNetwork (eq $webhookPort 10250) }}
{{- fail "kube.webhookPort 10250 is the kubelet's on the host's network; choose another, or turn kube.hostNetwork off" }}
{{- end }}
{{- if eq $webhookPort $metricsPort }}
{{- fail "kube.webhookPort and kube.metricsPort are the same; change one" }}
{{- end }}
{{- $tokens := list "admin" "kube" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "berth.metadata" (list . "kube" "berth-kube") | nindent 2 }}
spec:
  replicas: {{ .Values.kube.replicas }}
  strategy:
    {{- if $kube.hostNetwork }}
    # Two replicas cannot share a node's ports, and there may be no spare node.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
    {{- else }}
    rollingUpdate: {maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels:
      {{- include "berth.selector" "kube" | nindent 6 }}
  template:
    metadata:
      {{- include "berth.podMetadata" (list . "kube") | nindent 6 }}
    spec:
      serviceAccountName: berth-kube
      {{- if $kube.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- include "berth.pod" (list . .Values.kube "system-cluster-critical") | nindent 6 }}
      {{- include "berth.unprivilegedPod" . | nindent 6 }}
      {{- if not .Values.kube.affinity }}
      {{- include "berth.spread" "kube" | nindent 6 }}
      {{- end }}
      containers:
        - name: kube
          {{- include "berth.container" (list .) | nindent 10 }}
          command: [berth-kube]
          args:
            - --namespace={{ .Release.Namespace }}
            - --webhook-listen=:{{ $webhookPort }}
            - --metrics-listen=:{{ $metricsPort }}
            - --config-map=berth
            - --admin-token-file=/etc/berth/admin.token
            - --keep-own-token
            {{- if .Values.agent.enabled }}
            {{- $tokens = append $tokens "agent" }}
            - --agent-token-file=/etc/berth/agent.token
            {{- if .Values.agent.required }}
            - --require-agent
            {{- if .Values.agent.holdPods }}
            - --agent-run-dir=/run/berth-agent
            {{- end }}
            {{- end }}
            {{- end }}
            {{- if .Values.metrics.enabled }}
            {{- $tokens = append $tokens "metrics" }}
            - --metrics-token-file=/etc/berth/metrics.token
            {{- end }}
            {{- include "berth.args" (list . .Values.kube) | nindent 12 }}
          env:
            {{- include "berth.clientEnv" (list . "kube") | nindent 12 }}
          ports:
            - {name: webhooks, containerPort: {{ $webhookPort }}}
            - {name: metrics, containerPort: {{ $metricsPort }}}
          readinessProbe:
            httpGet: {scheme: HTTPS, port: webhooks, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            # The API server goes on calling until it has seen the endpoint leave.
            preStop: {sleep: {seconds: 5}}
          resources:
            {{- toYaml .Values.kube.resources | nindent 12 }}
          volumeMounts:
            - {name: secrets, mountPath: /etc/berth, readOnly: true}
            {{- if .Values.signInSecret }}
            - {name: sign-in, mountPath: /etc/berth-sign-in, readOnly: true}
            {{- end }}
      volumes:
        {{- include "berth.secretsVolume" (list . $tokens (list "ca.crt")) | nindent 8 }}
        {{- with .Values.signInSecret }}
        - name: sign-in
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "berth.metadata" (list . "kube" "berth-kube") | nindent 2 }}
spec:
  selector:
    {{- include "berth.selector" "kube" | nindent 4 }}
  ports:
    - {name: webhooks, port: 443, targetPort: webhooks}
    - {name: metrics, port: 8080, targetPort: metrics}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "berth.metadata" (list . "kube" "berth-kube") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "berth.selector" "kube" | nindent 6 }}
---
# berth-kube fills in this Secret and the two webhook configurations. Made here,
# they need no right to create any, and an uninstall removes them.
apiVersion: v1
kind: Secret
metadata:
  {{- include "berth.metadata" (list . "kube" "berth-kube") | nindent 2 }}
{{- range list "Mutating" "Validating" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: {{ . }}WebhookConfiguration
metadata:
  name: berth-kube
  labels:
    {{- include "berth.labels" (list $ "kube") | nindent 4 }}
{{- end }}
