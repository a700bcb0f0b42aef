apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "berth.metadata" (list . "kube" "berth-kube") | nindent 2 }}
spec:
  replicas: {{ .Values.kube.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "berth.selector" "kube" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "berth.labels" (list . "kube") | nindent 8 }}
      annotations:
        checksum/secrets: {{ include "berth.secretsChecksum" . | quote }}
    spec:
      serviceAccountName: berth-kube
      {{- include "berth.pod" (list . .Values.kube) | nindent 6 }}
      {{- include "berth.unprivilegedPod" . | nindent 6 }}
      {{- include "berth.spread" "kube" | nindent 6 }}
      containers:
        - name: kube
          {{- include "berth.container" (list .) | nindent 10 }}
          command: [berth-kube]
          args:
            - --namespace={{ .Release.Namespace }}
            - --webhook-listen=:9443
            - --metrics-listen=:8080
            {{- include "berth.args" (list . .Values.kube) | nindent 12 }}
          env:
            {{- include "berth.clientEnv" (list . "kube") | nindent 12 }}
          ports:
            - {name: webhooks, containerPort: 9443}
            - {name: metrics, containerPort: 8080}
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
      volumes:
        {{- include "berth.secretsVolume" (list . (list "kube") (list "ca.crt")) | nindent 8 }}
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
