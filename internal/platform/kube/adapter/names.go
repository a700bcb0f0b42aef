package adapter

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/kube"
)

// ownName is the name of the adapter's Secret, Lease, Service and webhook configurations.
const ownName = "berth-kube"

// The labels that users set.
const (
	enabledLabel = "berth.dev/enabled"
	serviceLabel = "berth.dev/service"
)

// valuesLabel marks a PortRange that follows the chart's values.
const valuesLabel = "berth.dev/from-values"

// startupTaint keeps Pods off a new node until its ranges are guarded.
const startupTaint = "berth.dev/unguarded"

// portsOpen is the readiness gate of a Pod with ports.
const portsOpen corev1.PodConditionType = "berth.dev/PortsOpen"

// portVariableAnnotation, with "false", leaves PORT out of a Pod's environment.
const portVariableAnnotation = "berth.dev/set-port-variable"

// The annotations that Berth writes on a Pod.
const (
	hostPortPrefix      = "host-port.berth.dev/"
	lastPortPrefix      = "last-port.berth.dev/"
	addressPrefix       = "address.berth.dev/"
	publicAddressPrefix = "public-address.berth.dev/"
	addressAnnotation   = "berth.dev/address"
	publicIPAnnotation  = "berth.dev/public-address"
	// checkedAnnotation says that no claim has the number of one of the Pod's plain hostPorts.
	checkedAnnotation = "berth.dev/host-ports-checked"
)

// resourcePrefix starts the name of a range's extended resource.
const resourcePrefix = "range.berth.dev/"

// The labels that tie a node or claim in Berth to its Kubernetes object.
const (
	clusterLabel   = api.ClusterLabel
	kindLabel      = "berth.dev/kind"
	namespaceLabel = kube.NamespaceLabel
	nameLabel      = kube.NameLabel
	uidLabel       = api.ObjectUIDLabel
)

// managedByKubernetes marks the claim that records a Pod's plain hostPorts.
const managedByKubernetes api.Manager = "kubernetes"

// isRequest reports whether an annotation asks for a port.
func isRequest(key string) bool { return strings.HasPrefix(key, kube.RequestPrefix) }

// isWrittenByBerth reports whether an annotation is one that only Berth may write.
func isWrittenByBerth(key string) bool {
	return key == addressAnnotation || key == publicIPAnnotation || key == checkedAnnotation || strings.HasPrefix(key, hostPortPrefix) ||
		strings.HasPrefix(key, lastPortPrefix) || strings.HasPrefix(key, addressPrefix) || strings.HasPrefix(key, publicAddressPrefix)
}

// kind is a kind of object that holds claims.
type kind string

const (
	kindPod        kind = "Pod"
	kindGameServer kind = "GameServer"
)

// holder names the object of a claim. Several in succession may have one name.
type holder struct {
	kind kind
	types.NamespacedName
}

func holderOf(c api.Claim) holder {
	return holder{kind(c.Labels[kindLabel]), types.NamespacedName{Namespace: c.Labels[namespaceLabel], Name: c.Labels[nameLabel]}}
}

func holderUID(c api.Claim) types.UID { return types.UID(c.Labels[uidLabel]) }

// claimName differs for each object and node. So a Pod never meets the claim
// of an earlier Pod with its name, and a binding never has to free one that may be in use.
// The exception is a Pod with a sticky port, since Berth keeps that number for the claim's name.
func claimName(o metav1.Object, node string, manager api.Manager) string {
	identity := string(o.GetUID())
	if pod, ok := o.(*corev1.Pod); ok && manager == "" && isSticky(pod) {
		identity = pod.Name
	}
	sum := sha256.Sum256([]byte(identity + "/" + node + "/" + string(manager)))
	return fmt.Sprintf("%s%x", kube.ClaimPrefix(o.GetNamespace(), o.GetName()), sum[:5])
}

// newClaim returns a claim that is not ready, for an object on a node.
func (a *Adapter) newClaim(k kind, o metav1.Object, node string, manager api.Manager, ports []api.Port) api.Claim {
	return api.Claim{
		Name: claimName(o, node, manager), Node: node, ManagedBy: manager, Ports: ports, Ready: new(false),
		Labels: api.Labels{clusterLabel: a.cluster, kindLabel: string(k), namespaceLabel: o.GetNamespace(), nameLabel: o.GetName(), uidLabel: string(o.GetUID())},
	}
}

// serviceOf returns the service of an object, or "" if it has none. A
// namespace has no dot, so no label can name a service of another.
func serviceOf(o metav1.Object, fallbacks ...string) string {
	labels := o.GetLabels()
	name := cmp.Or(labels[serviceLabel], labels["app.kubernetes.io/name"], labels["app"], cmp.Or(fallbacks...))
	if name == "" {
		return ""
	}
	return fmt.Sprintf("%.189s.%s", name, o.GetNamespace())
}
