# GKE admits Pods of the two system classes outside kube-system only where a
# quota covers them. This one is there to be found, and limits nothing.
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "berth.metadata" (list . "quota" "berth-critical-pods") | nindent 2 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
