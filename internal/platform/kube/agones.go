package kube

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/ports"
	"github.com/berth/berth/internal/yamldoc"
)

// GameServer is the part of an Agones GameServer's spec that bears on ports.
type GameServer struct {
	Ports []GameServerPort `json:"ports"`
	// Stored marks one from a cluster, in which Agones has filled in its choices.
	Stored bool `json:"-"`
}

// GameServerPort is one entry of a GameServer's ports. It decodes from the API's JSON.
type GameServerPort struct {
	Name          string         `json:"name"`
	Range         string         `json:"range"`
	PortPolicy    string         `json:"portPolicy"`
	Protocol      string         `json:"protocol"`
	ContainerPort api.TargetPort `json:"containerPort"`
	HostPort      api.HostPort   `json:"hostPort"`
	Source        yamldoc.Source `json:"-"`
}

// Agones's port policies, in lower case.
const (
	policyDynamic     = "dynamic"
	policyPassthrough = "passthrough"
	policyStatic      = "static"
	policyNone        = "none"
)

func (p GameServerPort) policy() string {
	return cmp.Or(strings.ToLower(strings.TrimSpace(p.PortPolicy)), policyDynamic)
}

// HasHostPort reports whether Agones gives the port a number on the node.
func (p GameServerPort) HasHostPort() bool { return p.policy() != policyNone }

// Transport returns the port's protocol, which for Agones is UDP by default.
func (p GameServerPort) Transport() (api.Protocol, error) {
	return api.ParseProtocol(cmp.Or(p.Protocol, string(api.UDP)))
}

// unguardedDefault is the warning for a port in a default range that only Agones knows.
const unguardedDefault = "Berth has no range \"default\" with managedBy: agones, so it may not guard the ports of Agones's default range"

// Check refuses a GameServer that names a range which Agones cannot have, and
// which Agones itself would accept. The warning is empty if there is none.
func (gs GameServer) Check(ranges ports.Ranges, namespace string) (warning string, err error) {
	for i, p := range gs.Ports {
		r, err := p.rangeIn(ranges, namespace)
		if err != nil {
			return "", fmt.Errorf("port %q: %w", cmp.Or(p.Name, model.Positional(i)), err)
		}
		if r.Name == "" && p.HasHostPort() && p.policy() != policyStatic {
			warning = unguardedDefault
		}
	}
	return warning, nil
}

// rangeIn returns the range that Agones picks the port's number from. It is
// zero if Agones picks none, or picks from a default range that Berth lacks.
func (p GameServerPort) rangeIn(ranges ports.Ranges, namespace string) (api.Range, error) {
	// Agones fills the name "default" in, and always has such a range.
	name := cmp.Or(p.Range, api.DefaultRange)
	protocol, _ := p.Transport() // Agones refuses a wrong one
	r, err := ports.RangeFor(ranges, api.Port{Policy: api.PolicyDynamic, Range: name, Protocol: protocol})
	switch {
	case ports.ReasonOf(err) == ports.UnknownRange && name != api.DefaultRange:
		return api.Range{}, fmt.Errorf("%w; %s", err, choices(ranges, namespace, api.ManagedByAgones))
	case p.policy() == policyNone:
		return api.Range{}, nil
	case p.policy() == policyStatic:
		fixed := api.Port{HostPort: p.HostPort, Protocol: protocol}
		if _, wrong := p.Confine(ranges, fixed); wrong != nil {
			return api.Range{}, model.OutsideRange.Errorf("%w; choose a number of that range, or name the range that has it", wrong)
		}
		return api.Range{}, checkHostPort(ranges, fixed, namespace)
	case r.ManagedBy == api.ManagedByAgones:
		return r, cmp.Or(err, checkNamespace(r, namespace))
	case name == api.DefaultRange:
		return api.Range{}, nil
	}
	return api.Range{}, model.RangeForbidden.Errorf("%s picks the numbers of range %q, not Agones; %s", r.ManagedBy, name, choices(ranges, namespace, api.ManagedByAgones))
}

// Confine takes the port that an entry has got. If its number is not of the range that
// the entry names, it says so, and lets in only the sources that both ranges allow.
func (p GameServerPort) Confine(ranges ports.Ranges, got api.Port) (api.Port, error) {
	name := cmp.Or(p.Range, api.DefaultRange)
	named, known := ranges.Named(name)
	// Agones fills the name "default" in, also where it picks no number.
	unnamed := name == api.DefaultRange && (p.policy() == policyStatic || named.ManagedBy != api.ManagedByAgones)
	if !known || unnamed || got.HostPort == 0 || ports.Has(named, got) {
		return got, nil
	}
	wrong := fmt.Errorf("it names range %q (%s), which does not have %d/%s", name, named.Ports, got.HostPort, got.Protocol)
	around := ranges.Around(got)
	if len(around) == 0 {
		return got, wrong
	}
	for _, r := range around {
		named.Allow = ports.CommonSources(named, r)
		named.Allow = ports.CommonSources(named, api.Range{Allow: r.Permitted()})
	}
	got.Allow = slices.Compact(slices.Sorted(slices.Values(named.Allow)))
	if len(got.Allow) == 0 || len(around) > 1 {
		got.Allow = []api.Source{api.NoSource}
	}
	return got, fmt.Errorf("%w: that is in range %q", wrong, around[0].Name)
}

// declaredGameServerPort is an entry that is well formed, and the port that it declares.
type declaredGameServerPort struct {
	entry GameServerPort
	port  model.Port
}

// declare adds the ports to w, with what Agones itself would say of them.
func (gs GameServer) declare(w *model.Workload) []declaredGameServerPort {
	var all []declaredGameServerPort
	for i, entry := range gs.Ports {
		if strings.EqualFold(entry.Protocol, "SCTP") {
			w.Notef(model.UnsupportedProtocol, entry.Source, "%s", model.NoSCTP)
			continue
		}
		name := cmp.Or(entry.Name, model.Positional(i))
		p, err := entry.port(name)
		if err != nil {
			w.Notef(model.InvalidPort, entry.Source, "port %q: %v", name, err)
			continue
		}
		if gs.Stored && p.Policy == api.PolicyFixed && p.Range == api.DefaultRange {
			p.Range = ""
		}
		if cause := entry.rejection(); cause != "" && !gs.Stored {
			w.Notef(model.PlatformRejects, entry.Source, "port %q: Agones rejects %s", name, cause)
		}
		declared := model.Port{Port: p, Source: entry.Source}
		w.Ports = append(w.Ports, declared)
		all = append(all, declaredGameServerPort{entry, declared})
	}
	return all
}

func (p GameServerPort) port(name string) (api.Port, error) {
	protocol, err := p.Transport()
	out := api.Port{Name: name, Range: p.Range, Protocol: protocol, Policy: api.PolicyDynamic, TargetPort: p.ContainerPort}
	switch p.policy() {
	case policyDynamic:
	case policyPassthrough:
		out.TargetPort = 0
	case policyStatic:
		if p.HostPort == 0 {
			return out, errors.New("portPolicy Static needs a hostPort")
		}
		out.Policy, out.HostPort = api.PolicyFixed, p.HostPort
	case policyNone:
		out.Policy, out.Range = api.PolicyNone, ""
	default:
		return out, fmt.Errorf("portPolicy %.40q is not Dynamic, Static, Passthrough or None", p.PortPolicy)
	}
	return out, err
}

// rejection says what Agones's own validation refuses in the port, if anything.
func (p GameServerPort) rejection() string {
	switch policy := p.policy(); {
	case p.HostPort != 0 && (policy == policyDynamic || policy == policyPassthrough):
		return "a hostPort where it picks the number itself; remove hostPort, or write portPolicy: Static"
	case p.ContainerPort != 0 && policy == policyPassthrough:
		return "a containerPort with portPolicy Passthrough; remove it, or write portPolicy: Dynamic"
	case p.ContainerPort == 0 && (policy == policyDynamic || policy == policyStatic):
		return "this policy without a containerPort; add one, or write portPolicy: Passthrough"
	}
	return ""
}

// placeGameServer adds what the webhook would do with each port. Ranges of
// which none is Agones's are not those of an Agones cluster. A GameServer runs
// with them only through `berth run --from`, so that is what is planned then.
func placeGameServer(pl *model.Placement, all []declaredGameServerPort, ranges ports.Ranges, namespace string) {
	_, forAgones := ranges.ManagedBy(api.ManagedByAgones)
	for _, d := range all {
		p := d.port
		r, err := d.entry.rangeIn(ranges, namespace)
		switch {
		case !forAgones && p.Policy == api.PolicyDynamic:
			placeWithoutAgones(pl, p, ranges, namespace)
		case err != nil:
			pl.Refuse(p, fmt.Errorf("port %q: %w", p.Name, err))
		case p.Policy != api.PolicyDynamic:
			p.Range = "" // Agones takes no notice of it
			pl.AddObserved(p, ranges)
		case r.Name == "":
			pl.Add(p, r)
			pl.Notef(model.Unguarded, p.Source, "port %q: %s; add that range, or name another", p.Name, unguardedDefault)
		default:
			pl.Add(p, r)
		}
	}
}

func placeWithoutAgones(pl *model.Placement, p model.Port, ranges ports.Ranges, namespace string) {
	r, _ := ranges.Named(cmp.Or(p.Range, api.DefaultRange)) // AddClaimed refuses an unknown one
	if err := checkNamespace(r, namespace); err != nil {
		pl.Refuse(p, fmt.Errorf("port %q: %w", p.Name, err))
		return
	}
	pl.AddClaimed(p, ranges)
	pl.Notef(model.NoAgonesRange, yamldoc.Source{File: p.Source.File},
		"no range has managedBy: agones, so GameServers are planned as `berth run --from` runs them; in a cluster, berth-kube refuses one that names a range without it")
}
