{{- if .Values.agent.enabled }}
{{- $cniResults := .Values.agent.cniResults }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "berth.metadata" (list . "agent" "berth-agent") | nindent 2 }}
spec:
  updateStrategy:
    # The rules stay while an agent is away. Two on one node would exclude each other.
    rollingUpdate: {maxUnavailable: {{ .Values.agent.maxUnavailable }}, maxSurge: 0}
  selector:
    matchLabels:
      {{- include "berth.selector" "agent" | nindent 6 }}
  template:
    metadata:
      {{- include "berth.podMetadata" (list . "agent") | nindent 6 }}
    spec:
      hostNetwork: true
      # To tell which program has a socket, so that no range cuts off sshd or the kubelet.
      hostPID: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      {{- include "berth.pod" (list . .Values.agent "system-node-critical") | nindent 6 }}
      securityContext:
        # Kubernetes gives an added capability to root only.
        runAsUser: 0
        seccompProfile: {type: RuntimeDefault}
        # SELinux keeps a container from the CNI's results, and from the node's directories.
        seLinuxOptions: {type: spc_t}
        # The runtime's profile lets a container look only at its own processes.
        appArmorProfile: {type: Unconfined}
      containers:
        - name: agent
          {{- /* The rules; the list of eBPF programs; the descriptors of root's processes, and of other users'. */}}
          {{- include "berth.container" (list . "NET_ADMIN" "BPF" "SYS_PTRACE" "DAC_READ_SEARCH") | nindent 10 }}
          command: [berth, agent]
          args:
            - --node=$(NODE_NAME)
            - --address=$(NODE_ADDRESS)
            - --data=/data
            - --relay-listen=off
            - --cni-results={{ if $cniResults }}/cni-results{{ end }}
            {{- if .Values.metrics.enabled }}
            - --metrics-listen=:{{ .Values.agent.metricsPort }}
            {{- end }}
            {{- include "berth.args" (list . .Values.agent) | nindent 12 }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: NODE_ADDRESS
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - {name: BERTH_RUN_DIR, value: /run/berth}
            {{- include "berth.clientEnv" (list . "agent") | nindent 12 }}
          {{- if .Values.metrics.enabled }}
          ports:
            - {name: metrics, containerPort: {{ .Values.agent.metricsPort }}}
          {{- end }}
          readinessProbe:
            exec: {command: [berth, agent, ready]}
            periodSeconds: 5
            timeoutSeconds: 10
          resources:
            {{- toYaml .Values.agent.resources | nindent 12 }}
          volumeMounts:
            - {name: secrets, mountPath: /etc/berth, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: run, mountPath: /run/berth}
            {{- if $cniResults }}
            - {name: cni-results, mountPath: /cni-results, readOnly: true}
            {{- end }}
      volumes:
        {{- include "berth.secretsVolume" (list . (list "agent") (list "ca.crt")) | nindent 8 }}
        {{- include "berth.agentVolumes" . | nindent 8 }}
        {{- with $cniResults }}
        - name: cni-results
          hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
        {{- end }}
{{- end }}
