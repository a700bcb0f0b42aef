package kube

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/ports"
	"github.com/berth/berth/internal/yamldoc"
)

// PodPorts are a Pod's ports, with its annotations applied.
type PodPorts struct {
	namespace string
	// all are in the order of the container ports, and then by name.
	all []podPort
	// malformed are the annotations that say nothing usable.
	malformed []model.Finding
	// refused are the annotations that the adapter cannot honour, whatever the ranges.
	refused []model.Finding
}

type podPort struct {
	listener
	// requested is set if an annotation asks for the port, which then has the annotation's name.
	requested bool
}

// Resolve applies the Pod's annotations to its container ports. One that names
// no container port asks for a port on which the Pod listens as it is.
func (pod Pod) Resolve() PodPorts {
	pp := PodPorts{namespace: pod.Namespace}
	declared := pod.listeners()
	for _, l := range declared {
		pp.all = append(pp.all, podPort{listener: l})
	}
	byName := func(a, b Request) int { return cmp.Compare(a.Name, b.Name) }
	for _, request := range slices.SortedFunc(slices.Values(pod.Requests), byName) {
		i := slices.IndexFunc(declared, func(l listener) bool { return slices.Contains(l.Names(), request.Name) })
		var base podPort
		if i >= 0 {
			base = pp.all[i]
		}
		p, err := request.applyTo(base)
		if err != nil {
			pp.malformed = append(pp.malformed, requestFinding(request.Name, request.Source, err))
			continue
		}
		if err := checkForwarding(p.Port.Port, pod.HostNetwork); err != nil {
			pp.refused = append(pp.refused, requestFinding(request.Name, request.Source, err))
		}
		if i >= 0 {
			pp.all[i] = p
		} else {
			pp.all = append(pp.all, p)
		}
	}
	pp.checkTogether()
	return pp
}

func requestError(name string, err error) error {
	return fmt.Errorf("%s%s: %w", RequestPrefix, name, err)
}

func requestFinding(name string, at yamldoc.Source, err error) model.Finding {
	return model.CodeOf(err).At(at, "%v", requestError(name, err))
}

// applyTo returns the container port base, which may be zero, with the request's name and options.
func (r Request) applyTo(base podPort) (podPort, error) {
	if base.requested {
		return base, fmt.Errorf("%q is another name of port %q, which has an annotation already; keep one", r.Name, base.Name)
	}
	options, err := api.ParsePortOptions(r.Name, r.Options)
	if err != nil {
		return base, err
	}
	if options.HostPort != 0 && base.HostPort != 0 && options.HostPort != base.HostPort {
		return base, fmt.Errorf("host=%d, but the container's port has host port %d; keep one", options.HostPort, base.HostPort)
	}
	p := base
	p.Name, p.Aliases, p.Source, p.requested = r.Name, nil, r.Source, true
	for _, name := range base.Names() {
		p.AddAlias(name)
	}
	p.Apply(options)
	return p, nil
}

// checkForwarding refuses a requested port that the agent could not forward as it is declared.
func checkForwarding(p api.Port, hostNetwork bool) error {
	if p.HostAddress.IsValid() {
		return errors.New("an annotated port is open at every address of the node; remove hostIP from the container's port")
	}
	if hostNetwork && p.Target() != api.TargetPort(p.HostPort) {
		return errors.New("under hostNetwork nothing is forwarded, so the Pod listens on the host port itself; remove target")
	}
	return nil
}

// checkTogether normalizes the requested ports, and refuses those that cannot be in one claim.
func (pp *PodPorts) checkTogether() {
	var requested []*podPort
	for i := range pp.all {
		if pp.all[i].requested {
			requested = append(requested, &pp.all[i])
		}
	}
	normal, err := api.NormalizePorts(pp.Requested())
	if err != nil {
		i, _ := yamldoc.FieldIndex(err) // without an index, the first port stands for all
		pp.refused = append(pp.refused, model.InvalidPort.At(requested[i].Source, "%v", err))
		return
	}
	others := pp.HostPorts()
	for i, p := range requested {
		p.Port.Port = normal[i]
		if at := slices.IndexFunc(others, func(o api.Port) bool { return ports.ShareNumber(normal[i], o) }); at >= 0 {
			err := model.SelfCollision.Errorf("the Pod asks for host port %d twice; for a second name on one port, write alias=NAME", max(p.HostPort, others[at].HostPort))
			pp.refused = append(pp.refused, requestFinding(p.Name, p.Source, err))
		}
		others = append(others, normal[i])
	}
}

// Err says why the Pod's annotations cannot be honoured, whatever the ranges are.
func (pp PodPorts) Err() error {
	return model.FirstError(slices.Concat(pp.malformed, pp.refused))
}

// Requested returns the ports that annotations ask for. They are normalized unless there is an [PodPorts.Err].
func (pp PodPorts) Requested() []api.Port {
	var requested []api.Port
	for _, p := range pp.all {
		if p.requested {
			requested = append(requested, p.Port.Port)
		}
	}
	return requested
}

// MainContainer names the container that declares the first requested port, if any does.
func (pp PodPorts) MainContainer() string {
	if i := slices.IndexFunc(pp.all, func(p podPort) bool { return p.requested }); i >= 0 {
		return pp.all[i].container
	}
	return ""
}

// HostPorts returns the hostPorts that have no annotation. Each is named by
// its position, since only its number matters.
func (pp PodPorts) HostPorts() []api.Port {
	var hostPorts []api.Port
	for i, p := range pp.all {
		if !p.requested && p.HostPort != 0 {
			p.Name, p.Aliases = model.Positional(i), nil
			hostPorts = append(hostPorts, p.Port.Port)
		}
	}
	return hostPorts
}

// display returns a port as a report shows it. Offset counts the workload's ports before the Pod's.
func (p podPort) display(offset int) model.Port {
	if p.requested {
		return p.Port
	}
	return p.displayed(offset)
}

// place adds what the webhooks would do with each port.
func (pp PodPorts) place(pl *model.Placement, ranges ports.Ranges) {
	pl.Findings = append(pl.Findings, pp.refused...)
	offset := len(pl.Ports)
	for _, p := range pp.all {
		port := p.display(offset)
		if !p.requested {
			placeHostPort(pl, port, ranges, pp.namespace)
			continue
		}
		normal, err := port.Normalize()
		if err != nil {
			pl.Add(port, api.Range{}) // checkTogether has refused it
			continue
		}
		r, err := requestedRange(ranges, normal, pp.namespace)
		if err != nil {
			pl.Refuse(port, requestError(port.Name, err))
			continue
		}
		pl.AddGranted(port, r)
	}
}

// placeHostPort adds a port that Berth does not grant, and which may have no host port at all.
func placeHostPort(pl *model.Placement, p model.Port, ranges ports.Ranges, namespace string) {
	if err := checkHostPort(ranges, p.Port, namespace); err != nil {
		pl.Refuse(p, err)
		return
	}
	pl.AddObserved(p, ranges)
}
