package docker

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/berth/berth/api"
)

// AllowLabel gives a container's ports their own sources, separated by commas.
// With a dot and a target port after it, it is for that port only.
const AllowLabel = "berth.allow"

// NoLabelsInMesh says why an [AllowLabel] does nothing for a port of Swarm's routing mesh.
const NoLabelsInMesh = "label " + AllowLabel + " does not apply to a port of Swarm's routing mesh, which lets in its range's sources; give the port a range of its own, or publish it with mode: host"

// IsAllowLabel reports whether a key is meant as an [AllowLabel], even if it is mistyped.
func IsAllowLabel(key string) bool { return strings.HasPrefix(strings.ToLower(key), AllowLabel) }

// NamedIn returns the named sources that a container's labels ask for, and whether it has any such label.
func NamedIn(labels api.Labels) (names []api.Source, asks bool) {
	for key, value := range labels {
		if IsAllowLabel(key) {
			list, _ := parseAllow(value) // HostPorts reports a wrong one
			names, asks = append(names, list...), true
		}
	}
	return names, asks
}

func closed() []api.Source { return []api.Source{api.NoSource} }

// parseAllow reads the value of a label. With an error it returns sources that close the port.
func parseAllow(value string) ([]api.Source, error) {
	var list []api.Source
	for item := range strings.SplitSeq(value, ",") {
		list = append(list, api.Source(item))
	}
	p, err := api.Port{Name: "p", HostPort: 1, Allow: list}.Normalize()
	if err != nil {
		return closed(), fmt.Errorf("%s", strings.TrimPrefix(err.Error(), `port "p": `))
	}
	return p.Allow, nil
}

// allowances are what a service's labels say of its ports.
type allowances struct {
	// rest is for the ports that byTarget does not have.
	rest     []api.Source
	byTarget map[api.TargetPort][]api.Source
	// problems are the labels that cannot be honoured, whatever the ranges are.
	problems []string
}

func (s Service) allowances() allowances {
	a := allowances{byTarget: map[api.TargetPort][]api.Source{}}
	astray := false
	for _, key := range slices.Sorted(maps.Keys(s.Labels)) {
		if !IsAllowLabel(key) {
			continue
		}
		list, err := parseAllow(s.Labels[key])
		suffix, forOne := strings.CutPrefix(key, AllowLabel+".")
		number, _ := strconv.Atoi(suffix) // no port has the target zero
		switch target := api.TargetPort(number); {
		case key == AllowLabel:
			a.rest = list
		case forOne && suffix == strconv.Itoa(number) && slices.ContainsFunc(s.Ports, func(p Port) bool { return (p.Published || s.onHost()) && p.hasTarget(target) }):
			a.byTarget[target] = list
		default:
			astray = true
			a.problems = append(a.problems, fmt.Sprintf("label %.80s names no published port, so each port without a label of its own is closed; write %s, or %[2]s.PORT with the container's own port, not the host's", key, AllowLabel))
			continue
		}
		if err != nil {
			a.problems = append(a.problems, fmt.Sprintf("label %s closes what it is for: %v", key, err))
		}
	}
	// Nobody can tell which port such a label was meant to protect.
	if astray {
		a.rest = closed()
	}
	return a
}

// of returns the own sources of a port that [allowances.split] has returned.
func (a allowances) of(p Port) []api.Source {
	if list, own := a.byTarget[p.Target]; own {
		return list
	}
	return a.rest
}

func (p Port) hasTarget(target api.TargetPort) bool {
	return p.Target <= target && int(target-p.Target) < p.Count
}

// split takes each target that has a label of its own out of its block.
func (a allowances) split(list []Port) (parts []Port) {
	targets := slices.Sorted(maps.Keys(a.byTarget))
	for _, p := range list {
		for _, target := range targets {
			for _, edge := range []api.TargetPort{target, target + 1} {
				if edge > p.Target && p.hasTarget(edge) {
					var head Port
					head, p = p.cut(int(edge - p.Target))
					parts = append(parts, head)
				}
			}
		}
		parts = append(parts, p)
	}
	return parts
}

// cut divides a block after its first n ports.
func (p Port) cut(n int) (head, tail Port) {
	head, tail = p, p
	head.Count, tail.Count, tail.Target, tail.Name = n, p.Count-n, p.Target+api.TargetPort(n), ""
	if p.Host.First != 0 && p.Host.Size() == p.Count {
		tail.Host.First += api.HostPort(n)
		head.Host.Last = tail.Host.First - 1
	}
	return head, tail
}
