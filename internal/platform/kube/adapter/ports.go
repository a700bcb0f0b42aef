package adapter

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/kube"
)

// containers returns a Pod's containers, the init containers last.
func containers(spec *corev1.PodSpec) []*corev1.Container {
	all := make([]*corev1.Container, 0, len(spec.Containers)+len(spec.InitContainers))
	for _, list := range [][]corev1.Container{spec.Containers, spec.InitContainers} {
		for i := range list {
			all = append(all, &list[i])
		}
	}
	return all
}

func containerPorts(container string, given []corev1.ContainerPort) []kube.ContainerPort {
	all := make([]kube.ContainerPort, len(given))
	for i, p := range given {
		all[i] = kube.ContainerPort{Container: container, Name: p.Name, Number: api.TargetPort(p.ContainerPort), Protocol: string(p.Protocol), HostPort: api.HostPort(p.HostPort), HostIP: p.HostIP}
	}
	return all
}

// rulesInput returns a Pod as the rules take it.
func rulesInput(pod *corev1.Pod) kube.Pod {
	in := kube.Pod{Namespace: pod.Namespace, HostNetwork: pod.Spec.HostNetwork}
	for i, c := range containers(&pod.Spec) {
		isSidecar := c.RestartPolicy != nil && *c.RestartPolicy == corev1.ContainerRestartPolicyAlways
		for _, p := range containerPorts(c.Name, c.Ports) {
			p.EndsFirst = i >= len(pod.Spec.Containers) && !isSidecar
			in.Ports = append(in.Ports, p)
		}
	}
	for key, value := range pod.Annotations {
		if name, ok := strings.CutPrefix(key, kube.RequestPrefix); ok {
			in.Requests = append(in.Requests, kube.Request{Name: name, Options: value})
		}
	}
	return in
}

// portRequests are the host ports that a Pod asks for.
type portRequests struct {
	// annotated come from its annotations. They are normalized, and named as their annotations.
	annotated []api.Port
	// container declares the first of them, if any does.
	container string
	// hostPorts are those that have no annotation.
	hostPorts []api.Port
}

// readRequests reads a Pod's annotations and hostPorts.
func readRequests(pod *corev1.Pod) (portRequests, error) {
	resolved := rulesInput(pod).Resolve()
	if err := resolved.Err(); err != nil {
		return portRequests{}, err
	}
	return portRequests{annotated: resolved.Requested(), container: resolved.MainContainer(), hostPorts: resolved.HostPorts()}, nil
}

// withoutAnnotations returns what is left of a Pod whose annotations are not honoured.
func withoutAnnotations(pod *corev1.Pod) portRequests {
	in := rulesInput(pod)
	in.Requests = nil
	return portRequests{hostPorts: in.Resolve().HostPorts()}
}

func asksForPorts(pod *corev1.Pod) bool {
	for key := range pod.Annotations {
		if isRequest(key) {
			return true
		}
	}
	return false
}

// usesHostPorts reports whether Berth may have anything to do for a Pod.
func usesHostPorts(pod *corev1.Pod) bool { return asksForPorts(pod) || hasHostPorts(pod) }

func hasHostPorts(pod *corev1.Pod) bool {
	return slices.ContainsFunc(containers(&pod.Spec), func(c *corev1.Container) bool {
		return slices.ContainsFunc(c.Ports, func(p corev1.ContainerPort) bool { return p.HostPort != 0 || pod.Spec.HostNetwork })
	})
}

// wasAdmitted reports whether the Pod passed the webhook at its creation. Only then
// does it know where to read its ports, and do the scheduler and quotas count them.
func wasAdmitted(pod *corev1.Pod, ports []api.Port) bool {
	// A port takes at least one block. The binding checks the exact amount.
	uncounted := int64(len(ports))
	for _, amount := range rangeLimits(pod) {
		uncounted -= amount
	}
	return uncounted <= 0
}

// isSticky reports whether a Pod asks for a port with sticky=true.
func isSticky(pod *corev1.Pod) bool {
	for key, options := range pod.Annotations {
		if name, ok := strings.CutPrefix(key, kube.RequestPrefix); ok {
			if p, err := api.ParsePortOptions(name, options); err == nil && p.Sticky {
				return true
			}
		}
	}
	return false
}

// boundPorts returns the ports with the numbers that the binding wrote on the
// Pod. They are fixed numbers like any other, and have to pass the same checks.
func boundPorts(pod *corev1.Pod, ports []api.Port) ([]api.Port, bool) {
	ports = slices.Clone(ports)
	for i := range ports {
		p := &ports[i]
		number, err := strconv.Atoi(pod.Annotations[hostPortPrefix+p.Name])
		if err != nil || number < 1 || number > api.MaxPort || p.HostPort != 0 && p.HostPort != api.HostPort(number) {
			return nil, false
		}
		p.HostPort, p.Policy = api.HostPort(number), api.PolicyFixed
	}
	return ports, true
}

// sameNumbers reports whether granted ports are the wanted ones, whichever range holds them now.
func sameNumbers(granted, wanted []api.Port) bool {
	return slices.EqualFunc(granted, wanted, func(have, want api.Port) bool {
		want.Range, want.HostAddress = "", cmp.Or(want.HostAddress, have.HostAddress) // a range with a network gives one
		return have.Satisfies(want)
	})
}

func finished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}
