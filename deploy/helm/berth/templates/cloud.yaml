{{- $cloud := .Values.cloud }}
{{- if $cloud.args }}
# It has no rights in Kubernetes. The cloud knows the Pod by it.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "berth.metadata" (list . "cloud" "berth-cloud" $cloud.serviceAccountAnnotations) | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "berth.metadata" (list . "cloud" "berth-cloud") | nindent 2 }}
spec:
  replicas: 1
  # Two with different arguments would undo each other's rules.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "berth.selector" "cloud" | nindent 6 }}
  template:
    metadata:
      {{- include "berth.podMetadata" (list . "cloud") | nindent 6 }}
    spec:
      serviceAccountName: berth-cloud
      {{- include "berth.pod" (list . $cloud "system-cluster-critical") | nindent 6 }}
      {{- include "berth.unprivilegedPod" . | nindent 6 }}
      containers:
        - name: cloud
          {{- include "berth.container" (list .) | nindent 10 }}
          command: [berth-cloud]
          args:
            {{- toYaml $cloud.args | nindent 12 }}
            {{- include "berth.args" (list . $cloud) | nindent 12 }}
          env:
            {{- /* berth-kube's token has the role adapter. */}}
            {{- include "berth.clientEnv" (list . "kube") | nindent 12 }}
            {{- with $cloud.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          resources:
            {{- toYaml $cloud.resources | nindent 12 }}
          volumeMounts:
            - {name: secrets, mountPath: /etc/berth, readOnly: true}
            {{- if $cloud.credentialsSecret }}
            - {name: credentials, mountPath: /etc/berth-cloud, readOnly: true}
            {{- end }}
      volumes:
        {{- include "berth.secretsVolume" (list . (list "kube") (list "ca.crt")) | nindent 8 }}
        {{- with $cloud.credentialsSecret }}
        - name: credentials
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
{{- end }}
