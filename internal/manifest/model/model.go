// Package model describes workloads, their ports and what is wrong with them,
// in the same terms for every platform.
package model

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/yamldoc"
)

// Platform is the system that a manifest is written for.
type Platform string

// The platforms.
const (
	Berth      Platform = "berth"
	Kubernetes Platform = "kubernetes"
	Agones     Platform = "agones"
	Nomad      Platform = "nomad"
	Marathon   Platform = "marathon"
	Docker     Platform = "docker"
)

// Workload is something that runs as a whole on one node: a Pod, a Nomad
// group, a Marathon app or pod, or a Compose service.
type Workload struct {
	// Name is JOB/GROUP, metadata.name or generateName, or an app's id.
	Name     string
	Source   yamldoc.Source
	Platform Platform
	// Namespace is empty unless the manifest gives one.
	Namespace string
	// Service is the name under which Berth publishes the workload.
	Service string
	Labels  api.Labels
	// Ports include those of sidecars. Every one has a name and a protocol.
	Ports []Port
	// Services are those that a Nomad group registers.
	Services []Service
	// Template is the place of the workload that a Rollout's workloadRef
	// names, and zero for any other workload.
	Template yamldoc.Source
	// Bases are the places of the Compose services in other files that this one extends, and so replaces.
	Bases []yamldoc.Source
	// Project is the name of a Compose project. Build is the kustomization that has made the
	// workload, or tells it from another reading of the same Compose file.
	Project, Build string
	// Only has the conditions under which it runs on a node, by what they are about, such as
	// a label of the node's. Two workloads whose conditions cannot both hold never meet.
	Only api.Constraints
	// Copies is how many run on one node, where the manifest decides that, and else zero.
	Copies int
	// Findings are those that do not depend on the ranges.
	Findings []Finding
	// Rules is nil if the ports are claimed as they are declared.
	Rules Rules
}

// Condition is one of a workload's conditions for a node.
type Condition = api.Constraint

// Port is a port as a manifest declares it. Its Range is empty unless named.
type Port struct {
	api.Port
	Source yamldoc.Source
	// HostNetwork names the node's address that the port is on, as Nomad's
	// host_network does. Empty means the usual one.
	HostNetwork string
	// Within is the span from which the platform picks a dynamic port, if the manifest gives one.
	Within api.Span
	// Shared lets several workloads have the number, as Nomad's ignore_collision does.
	Shared bool
	// EveryNode marks a number that all nodes have for all copies, as a NodePort or a Swarm's ingress.
	EveryNode bool
	// PlatformOnly marks a port that the platform adds for a proxy of its own,
	// such as a gateway's. A claim has no use for it.
	PlatformOnly bool
}

// Service is a service that a workload registers.
type Service struct {
	Name   string
	Source yamldoc.Source
	// Port names one of the workload's ports. If it is empty, Number may hold a literal.
	Port   string
	Number api.TargetPort
	Tags   []string
	Checks []Check
	// Sidecar is nil for a service outside the mesh.
	Sidecar *Sidecar
}

// Sidecar is the mesh proxy of a service.
type Sidecar struct {
	// LocalPort, if set, is where the sidecar reaches the service, in place of
	// the service's port.
	LocalPort api.TargetPort
	Upstreams []api.Upstream
}

// Check is a health check. Port and Number are as in Service, and default to the service's.
type Check struct {
	// Type is the platform's word, in lower case: tcp, http, grpc or script.
	Type              string
	Port              string
	Number            api.TargetPort
	Path              string
	Interval, Timeout time.Duration
	// Exposed is set where the port is the sidecar's, which passes the check on to the service.
	Exposed bool
}

// request returns what the port asks of Berth. A host network that has a
// range's name means that range, unless the port names one itself.
func (p Port) request(ranges []api.Range) api.Port {
	port := p.Port
	if port.Range == "" && p.HostNetwork != "" && port.Policy != api.PolicyNone &&
		slices.ContainsFunc(ranges, func(r api.Range) bool { return r.Name == p.HostNetwork }) {
		port.Range = p.HostNetwork
	}
	return port
}

// Apply overrides what the manifest declares with the options of a one-line port.
func (p *Port) Apply(options api.Port) {
	p.Range = cmp.Or(options.Range, p.Range)
	p.Protocol = cmp.Or(options.Protocol, p.Protocol, api.TCP)
	p.HostPort = cmp.Or(options.HostPort, p.HostPort)
	p.TargetPort = cmp.Or(options.TargetPort, p.TargetPort)
	p.Count, p.Expose, p.Sticky, p.Allow = options.Count, options.Expose, options.Sticky, options.Allow
	for _, alias := range options.Aliases {
		p.AddAlias(alias)
	}
	p.Policy = PolicyOf(p.HostPort)
}

// AddAlias gives the port a further name, unless it has that name already.
func (p *Port) AddAlias(name string) {
	// One past the limit is enough for the port to be refused.
	if name != "" && len(p.Aliases) <= api.MaxAliases && name != p.Name && !slices.Contains(p.Aliases, name) {
		p.Aliases = append(p.Aliases, name)
	}
}

// PolicyOf returns the policy of a host port for which zero means any.
func PolicyOf(host api.HostPort) api.Policy {
	if host == 0 {
		return api.PolicyDynamic
	}
	return api.PolicyFixed
}

// Positional returns the name of an unnamed port.
func Positional(index int) string { return fmt.Sprintf("port%d", index) }

// ErrTooManyPorts refuses a workload with more ports than a claim can hold.
var ErrTooManyPorts = fmt.Errorf("the workload has more named ports than the limit of %d; ask for a block with count", api.MaxClaimPorts)

// ClaimPorts returns the normalized ports that a claim for the workload asks
// for, given the ranges that exist.
func (w Workload) ClaimPorts(ranges []api.Range) ([]api.Port, error) {
	for _, f := range w.Findings {
		if f.Code == InvalidPort {
			return nil, f.Source.Errorf("%s", f.Message)
		}
	}
	var ports []api.Port
	for _, p := range w.Ports {
		if p.PlatformOnly {
			continue
		}
		if p.Within.First != 0 {
			return nil, p.Source.Errorf("port %q: a claim cannot pick from the span %s; give it one host port, or none", p.Name, p.Within)
		}
		port, err := p.request(ranges).Normalize()
		if err != nil {
			return nil, p.Source.Errorf("%w", err)
		}
		ports = append(ports, port)
	}
	ports, err := api.NormalizePorts(ports)
	if err != nil {
		return nil, w.Source.Errorf("%w", err)
	}
	return ports, nil
}

// Notef adds a finding to the workload.
func (w *Workload) Notef(code Code, at yamldoc.Source, format string, args ...any) {
	w.Findings = append(w.Findings, code.At(at, format, args...))
}

// PortAdvice tells the author of a wrong reference which ports there are.
func (w *Workload) PortAdvice() string {
	const shown = 8
	if len(w.Ports) == 0 {
		return "declare it"
	}
	var names []string
	for _, p := range w.Ports[:min(shown, len(w.Ports))] {
		names = append(names, fmt.Sprintf("%s (%s)", p.Name, p.Protocol))
	}
	return "declare it, or name one of " + strings.Join(names, ", ")
}
