{{- $server := .Values.server }}
{{- $etcd := $server.etcd }}
{{- $embedded := not $etcd.endpoints }}
{{- if and $server.persistence.existingClaim (not $server.persistence.enabled) }}
{{- fail "server.persistence has an existingClaim but is not enabled; remove one of the two" }}
{{- end }}
{{- if and $embedded (gt (int $server.replicas) 1) }}
{{- fail "server.replicas is more than 1, but the embedded etcd has room for one server; set server.etcd.endpoints" }}
{{- end }}
{{- if and $embedded (or $etcd.prefix $etcd.caSecret $etcd.clientSecret $etcd.userSecret) }}
{{- fail "server.etcd has settings but no endpoints; add them, or remove the settings to use the embedded etcd" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "berth.metadata" (list . "server" "berth") | nindent 2 }}
spec:
  replicas: {{ $server.replicas }}
  strategy:
    type: {{ ternary "Recreate" "RollingUpdate" $embedded }}
    {{- if not $embedded }}
    # Left to its default, this could not be removed on a change to the embedded etcd.
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 25%}
    {{- end }}
  selector:
    matchLabels:
      {{- include "berth.selector" "server" | nindent 6 }}
  template:
    metadata:
      {{- include "berth.podMetadata" (list . "server") | nindent 6 }}
    spec:
      automountServiceAccountToken: false
      {{- include "berth.pod" (list . $server "system-cluster-critical") | nindent 6 }}
      {{- include "berth.unprivilegedPod" . | nindent 6 }}
      {{- if not .Values.server.affinity }}
      {{- include "berth.spread" "server" | nindent 6 }}
      {{- end }}
      containers:
        - name: server
          {{- include "berth.container" (list .) | nindent 10 }}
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
            {{- include "berth.args" (list . $server) | nindent 12 }}
          env:
            # For "kubectl exec deploy/berth -- berth claims".
            {{- include "berth.clientEnv" (list . "admin") | nindent 12 }}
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
            {{- toYaml $server.resources | nindent 12 }}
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
        {{- include "berth.secretsVolume" (list . (list "admin") (list "ca.crt" "tls.crt" "tls.key")) | nindent 8 }}
        {{- if $embedded }}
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
---
apiVersion: v1
kind: Service
metadata:
  {{- include "berth.metadata" (list . "server" "berth" $server.service.annotations) | nindent 2 }}
spec:
  type: {{ $server.service.type }}
  selector:
    {{- include "berth.selector" "server" | nindent 4 }}
  ports:
    - {name: https, port: 4780, targetPort: https}
    - {name: xds, port: 4781, targetPort: xds}
    {{- if $server.dns }}
    - {name: dns, port: 4753, protocol: UDP}
    - {name: dns-tcp, port: 4753, protocol: TCP}
    {{- end }}
{{- if and $embedded $server.persistence.enabled (not $server.persistence.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "berth.metadata" (list . "server" "berth" (dict "helm.sh/resource-policy" "keep")) | nindent 2 }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with $server.persistence.storageClass }}
  storageClassName: {{ . }}
  {{- end }}
  resources:
    requests: {storage: {{ $server.persistence.size }}}
{{- end }}
