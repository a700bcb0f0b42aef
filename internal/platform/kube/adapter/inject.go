package adapter

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/api"
)

// The functions here inject ports into a Pod. Each is idempotent, since the API
// server may call the webhook twice.

// requestRanges has the scheduler and quotas count the Pod's ports.
func requestRanges(pod *corev1.Pod, amounts map[corev1.ResourceName]int64) {
	ours := func(name corev1.ResourceName, _ resource.Quantity) bool {
		return strings.HasPrefix(string(name), resourcePrefix)
	}
	for _, c := range containers(&pod.Spec) {
		maps.DeleteFunc(c.Resources.Limits, ours)
		maps.DeleteFunc(c.Resources.Requests, ours)
	}
	resources := &pod.Spec.Containers[0].Resources
	for _, list := range []*corev1.ResourceList{&resources.Limits, &resources.Requests} {
		if *list == nil {
			*list = corev1.ResourceList{}
		}
		for name, amount := range amounts {
			(*list)[name] = *resource.NewQuantity(amount, resource.DecimalSI)
		}
	}
}

func fromAnnotation(name, key string) corev1.EnvVar {
	field := &corev1.ObjectFieldSelector{APIVersion: "v1", FieldPath: "metadata.annotations['" + key + "']"}
	return corev1.EnvVar{Name: name, ValueFrom: &corev1.EnvVarSource{FieldRef: field}}
}

// listenVariable gives the number to listen on, which for a passthrough port
// is known only once the Pod is bound.
func listenVariable(name string, p api.Port) corev1.EnvVar {
	if p.TargetPort == 0 {
		return fromAnnotation(name, hostPortPrefix+p.Name)
	}
	return corev1.EnvVar{Name: name, Value: strconv.Itoa(int(p.TargetPort))}
}

// lastVariable is listenVariable for a block's last number.
func lastVariable(name string, p api.Port) corev1.EnvVar {
	if p.TargetPort == 0 {
		return fromAnnotation(name, lastPortPrefix+p.Name)
	}
	return corev1.EnvVar{Name: name, Value: strconv.Itoa(int(p.TargetPort) + p.Count - 1)}
}

// setEnvironment tells every container the ports. The variables go first, so
// that the container's own can refer to them.
func setEnvironment(pod *corev1.Pod, asked portRequests) {
	env := []corev1.EnvVar{fromAnnotation("BERTH_PUBLIC_IP", publicIPAnnotation)}
	for _, p := range asked.annotated {
		for _, name := range p.Names() {
			name = api.EnvName(name)
			env = append(env, listenVariable("BERTH_PORT_"+name, p),
				fromAnnotation("BERTH_ADDR_"+name, addressPrefix+p.Name), fromAnnotation("BERTH_PUBLIC_ADDR_"+name, publicAddressPrefix+p.Name))
			if p.Count > 1 {
				env = append(env, corev1.EnvVar{Name: "BERTH_COUNT_" + name, Value: strconv.Itoa(p.Count)}, lastVariable("BERTH_LAST_PORT_"+name, p))
			}
		}
	}
	for _, c := range containers(&pod.Spec) {
		c.Env = slices.Concat(env, slices.DeleteFunc(c.Env, func(v corev1.EnvVar) bool { return hasVariable(env, v.Name) }))
	}
}

// setPortVariable gives one container PORT, since all share their addresses. It
// warns if that may hide a PORT from a ConfigMap or Secret, which Berth cannot read.
func setPortVariable(pod *corev1.Pod, asked portRequests) (warning string, err error) {
	wanted, given := pod.Annotations[portVariableAnnotation]
	if given && wanted != "true" && wanted != "false" {
		return "", fmt.Errorf(`annotation %s is %.40q; write "true" or "false"`, portVariableAnnotation, wanted)
	}
	all := containers(&pod.Spec)
	main := all[max(0, slices.IndexFunc(all, func(c *corev1.Container) bool { return c.Name == asked.container }))]
	if wanted == "false" || hasVariable(main.Env, "PORT") {
		return "", nil
	}
	main.Env = slices.Insert(main.Env, 0, listenVariable("PORT", asked.annotated[0]))
	if !given && slices.ContainsFunc(main.EnvFrom, func(from corev1.EnvFromSource) bool { return strings.HasPrefix("PORT", from.Prefix) }) {
		warning = fmt.Sprintf(`container %q gets PORT from Berth, which overrides any PORT from its envFrom; set the annotation %s to "false" to leave it out, or to "true" to keep it`,
			main.Name, portVariableAnnotation)
	}
	return warning, nil
}

func hasVariable(env []corev1.EnvVar, name string) bool {
	return slices.ContainsFunc(env, func(v corev1.EnvVar) bool { return v.Name == name })
}

// grantAnnotations returns what a binding writes on the Pod.
func grantAnnotations(c api.Claim, node api.Node) map[string]string {
	annotations := map[string]string{addressAnnotation: node.Address.String()}
	if node.PublicAddress.IsValid() {
		annotations[publicIPAnnotation] = node.PublicAddress.String()
	}
	for _, p := range c.Ports {
		annotations[hostPortPrefix+p.Name] = strconv.Itoa(int(p.HostPort))
		if p.Count > 1 {
			annotations[lastPortPrefix+p.Name] = strconv.Itoa(int(p.Span().Last))
		}
		annotations[addressPrefix+p.Name] = netip.AddrPortFrom(p.AddressOn(node), uint16(p.HostPort)).String()
		if node.PublicAddress.IsValid() {
			annotations[publicAddressPrefix+p.Name] = netip.AddrPortFrom(node.PublicAddress, uint16(p.HostPort)).String()
		}
	}
	return annotations
}

func affinityOf(pod *corev1.Pod) *corev1.Affinity {
	if pod.Spec.Affinity == nil {
		pod.Spec.Affinity = &corev1.Affinity{}
	}
	return pod.Spec.Affinity
}

// throughScheduler turns spec.nodeName into an affinity for that node: a Pod
// that skips the scheduler has no binding, and would start without its numbers.
func throughScheduler(pod *corev1.Pod) {
	affinity := affinityOf(pod)
	if affinity.NodeAffinity == nil {
		affinity.NodeAffinity = &corev1.NodeAffinity{}
	}
	required := &affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution
	if *required == nil || len((*required).NodeSelectorTerms) == 0 {
		*required = &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{}}}
	}
	for i := range (*required).NodeSelectorTerms {
		term := &(*required).NodeSelectorTerms[i]
		term.MatchFields = append(term.MatchFields, corev1.NodeSelectorRequirement{Key: metav1.ObjectNameField, Operator: corev1.NodeSelectorOpIn, Values: []string{pod.Spec.NodeName}})
	}
	// With nodeName, the Pod would have ignored these taints.
	pod.Spec.Tolerations = append(pod.Spec.Tolerations, corev1.Toleration{Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoSchedule})
	pod.Spec.NodeName = ""
}

// addAntiAffinity stops the scheduler from choosing, time and again, a node on which
// a Pod of the same namespace has the same fixed number.
func addAntiAffinity(pod *corev1.Pod, ports []api.Port) {
	for _, p := range ports {
		if p.Policy != api.PolicyFixed {
			continue
		}
		affinity := affinityOf(pod)
		if affinity.PodAntiAffinity == nil {
			affinity.PodAntiAffinity = &corev1.PodAntiAffinity{}
		}
		terms := &affinity.PodAntiAffinity.RequiredDuringSchedulingIgnoredDuringExecution
		for _, protocol := range p.Protocol.Each() {
			label := fmt.Sprintf("fixed.berth.dev/%s-%d", protocol, p.HostPort)
			metav1.SetMetaDataLabel(&pod.ObjectMeta, label, "true")
			if !slices.ContainsFunc(*terms, func(t corev1.PodAffinityTerm) bool {
				return t.LabelSelector != nil && t.LabelSelector.MatchLabels[label] != ""
			}) {
				*terms = append(*terms, corev1.PodAffinityTerm{TopologyKey: corev1.LabelHostname, LabelSelector: &metav1.LabelSelector{MatchLabels: map[string]string{label: "true"}}})
			}
		}
	}
}
