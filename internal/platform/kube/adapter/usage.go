package adapter

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/kube"
	"github.com/berth/berth/internal/ports"
)

// usage is who holds the numbers of one node.
type usage struct {
	// counted are the claims of Pods' annotations. The scheduler counts those
	// itself, by the Pods' requests.
	counted      []api.Claim
	others       []api.Claim
	reservations []api.Reservation
	// pods are those on the node. Only capacity needs them.
	pods []*corev1.Pod
}

// demand returns how much of each range's resource the ports take: one for each
// block, or else number, whether it is wanted in one protocol or both. Counting TCP and
// UDP together may leave numbers unused, but never promises one that is not there.
func demand(all ports.Ranges, wanted []api.Port) map[corev1.ResourceName]int64 {
	amounts := map[corev1.ResourceName]int64{}
	for _, p := range wanted {
		r, _ := all.Named(p.Range) // the zero range counts numbers
		amounts[corev1.ResourceName(resourcePrefix+p.Range)] += int64(r.BlocksFor(p))
	}
	return amounts
}

// blockWarnings names the ports that a blockSize does not keep from fragmenting their range.
func blockWarnings(all ports.Ranges, wanted []api.Port) (warnings []string) {
	for _, p := range wanted {
		if r, _ := all.Named(p.Range); r.BlockSize > 0 && p.HostPort == 0 && r.BlocksFor(p) > 1 {
			warnings = append(warnings, fmt.Sprintf("port %q takes %d blocks of range %q in a row, so the Pod may stay Pending on a node whose free blocks lie apart; use a range with a blockSize of %d or more",
				p.Name, r.BlocksFor(p), r.Name, p.Size()))
		}
	}
	return warnings
}

// rangeLimits returns how much of each range's resource a Pod has requested.
func rangeLimits(pod *corev1.Pod) map[corev1.ResourceName]int64 {
	amounts := map[corev1.ResourceName]int64{}
	for _, c := range containers(&pod.Spec) {
		for name, amount := range c.Resources.Limits {
			if strings.HasPrefix(string(name), resourcePrefix) {
				amounts[name] += amount.Value()
			}
		}
	}
	return amounts
}

// checkCounted refuses a Pod that needs more than the scheduler and quotas have counted for it.
func checkCounted(pod *corev1.Pod, needs map[corev1.ResourceName]int64) error {
	limits := rangeLimits(pod)
	for name, amount := range needs {
		if limits[name] < amount {
			return fmt.Errorf("the Pod requests %d of %s but needs %d, since the range has changed after the Pod was made; make it anew", limits[name], name, amount)
		}
	}
	return nil
}

func portsOf(claims []api.Claim) []api.Port {
	var ports []api.Port
	for _, c := range claims {
		ports = append(ports, c.Ports...)
	}
	return ports
}

func numbersOf(ports []api.Port) api.Spans {
	var spans []api.Span
	for _, p := range ports {
		if p.HostPort != 0 {
			spans = append(spans, p.Span())
		}
	}
	return api.MergeSpans(spans...)
}

// requested returns what the scheduler has counted for the Pods that hold claims.
// That is their demand, unless a range's blockSize has changed since they were made.
func (u usage) requested(all ports.Ranges) map[corev1.ResourceName]int64 {
	pods := map[types.UID]*corev1.Pod{}
	for _, pod := range u.pods {
		pods[pod.UID] = pod
	}
	sum := map[corev1.ResourceName]int64{}
	for _, c := range u.counted {
		amounts := demand(all, c.Ports)
		if pod := pods[holderUID(c)]; pod != nil {
			amounts = rangeLimits(pod)
		}
		for name, amount := range amounts {
			sum[name] += amount
		}
	}
	return sum
}

// capacity returns what a node should advertise: for each range, the blocks or
// numbers that Pods' annotations hold or could get. A closed range has only the former.
func (u usage) capacity(node api.Node, all ports.Ranges, closed func(name string) bool) map[corev1.ResourceName]int64 {
	taken := slices.Concat(numbersOf(portsOf(u.others)), node.Status.Strangers.TCP, node.Status.Strangers.UDP)
	for _, r := range u.reservations {
		taken = append(taken, api.Span{First: r.HostPort, Last: r.HostPort})
	}
	counted := portsOf(u.counted)
	var held []api.Span
	for _, p := range counted {
		r, _ := all.Named(p.Range) // the zero range has no blocks
		held = append(held, r.Footprint(p))
	}
	taken = api.MergeSpans(taken...).Without(api.MergeSpans(held...))
	inUse, requested := demand(all, counted), u.requested(all)

	capacity := map[corev1.ResourceName]int64{}
	for _, r := range all.On(node.Labels) {
		if !kube.IsResource(r) {
			continue
		}
		name := corev1.ResourceName(resourcePrefix + r.Name)
		// Never below what Pods have requested, or a restarted kubelet would fail them.
		capacity[name] = requested[name]
		if !node.Status.Draining && !node.Status.Recovering && !closed(r.Name) {
			capacity[name] += max(0, blocksWithout(r, taken)-inUse[name])
		}
	}
	return capacity
}

// blocksWithout counts the blocks of a range that have none of these numbers.
func blocksWithout(r api.Range, taken api.Spans) (count int64) {
	if r.BlockSize == 0 {
		return int64(r.Ports.Without(taken).Size())
	}
	for block := range r.Blocks() {
		if !taken.Overlaps(block) {
			count++
		}
	}
	return count
}

// checkFree refuses plain hostPorts that would take a number from a claim
// or a reservation. Among themselves, they are kept apart by Kubernetes.
func (u usage) checkFree(hostPorts []api.Port) error {
	for _, p := range hostPorts {
		for _, c := range slices.Concat(u.counted, u.others) {
			if !c.Observed() && slices.ContainsFunc(c.Ports, func(held api.Port) bool { return ports.ShareNumber(p, held) }) {
				return api.Errorf(api.CodePortTaken, "hostPort %d/%s on node %s is held by claim %q; %s", p.HostPort, p.Protocol, c.Node, c.Name, useAnnotation())
			}
		}
		for _, r := range u.reservations {
			if r.HostPort == p.HostPort {
				return api.Errorf(api.CodePortTaken, "hostPort %d is held by reservation %q; %s", p.HostPort, r.Name, useAnnotation())
			}
		}
	}
	return nil
}

func useAnnotation() string {
	return fmt.Sprintf("choose a number outside Berth's ranges, or ask for one with the annotation %sNAME", kube.RequestPrefix)
}
