// Package adapter gives the ports of Nomad jobs named ranges: it rewrites jobs,
// configures clients, and keeps the claims of allocations.
package adapter

import (
	"cmp"
	"maps"
	"slices"

	nomadapi "github.com/hashicorp/nomad/api"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/nomad"
)

// The types below are the part of Nomad's JSON that bears on ports. They are
// only read. Nomad's own would fail on a field that another version writes
// differently, however little it matters here.

type job struct {
	ID, Name, Namespace, Region string
	// ParentID is set on a launch of a periodic or parameterized job.
	ParentID       string
	JobModifyIndex uint64
	Stop           bool
	NodePool       string
	Datacenters    []string
	Constraints    []nomad.Constraint
	Meta           map[string]string
	Update         update
	TaskGroups     []group
}

type update struct {
	Canary      *int
	HealthCheck string
}

type group struct {
	Name        string
	Count       *int
	Meta        map[string]string
	Update      update
	Networks    []network
	Services    []service
	Tasks       []task
	Constraints []nomad.Constraint
}

type task struct {
	Name        string
	Meta        map[string]string
	Services    []service
	Resources   resources
	Constraints []nomad.Constraint
}

type resources struct{ Networks []network }

type network struct {
	Mode, IP                    string
	ReservedPorts, DynamicPorts []nomadapi.Port
}

func (n network) ports() []nomadapi.Port { return slices.Concat(n.ReservedPorts, n.DynamicPorts) }

type service struct {
	Name, PortLabel, Provider string
	Address, AddressMode      string
	Checks                    []struct{}
	Tags, CanaryTags          []string
	Connect                   struct {
		SidecarService *struct{ Port string }
		Gateway        *struct{}
	}
}

// jobKey identifies a job as its author submits it.
type jobKey struct{ namespace, id string }

func (k jobKey) String() string {
	if k.namespace == nomadapi.DefaultNamespace {
		return k.id
	}
	return k.id + " in namespace " + k.namespace
}

func (j *job) key() jobKey { return jobKey{j.Namespace, cmp.Or(j.ParentID, j.ID)} }

// planGroup applies the rules to one of the job's groups.
func (j *job) planGroup(g group, ranges []api.Range) *nomad.GroupPlan {
	return nomad.PlanGroup(j.rulesInput(), g.rulesInput(), ranges)
}

func (j *job) scope(g group) nomad.Scope { return j.rulesInput().Scope(g.rulesInput()) }

// rulesInput returns the job, without its groups, as the rules take it.
func (j *job) rulesInput() nomad.Job {
	return nomad.Job{ID: j.ID, Name: j.Name, Namespace: j.Namespace, Meta: settings(j.Meta), NodePool: j.NodePool, Datacenters: j.Datacenters, Constraints: j.Constraints}
}

// rulesInput returns the part of the group that a rewrite can change, as the
// rules take it. Nomad allows a group one network.
func (g group) rulesInput() nomad.Group {
	in := nomad.Group{Name: g.Name, Meta: settings(g.Meta), TaskMeta: map[string][]nomad.Setting{}, Constraints: slices.Clone(g.Constraints)}
	if len(g.Networks) > 0 {
		in.Mode, in.Ports = g.Networks[0].Mode, g.Networks[0].rulesInput()
	}
	for _, s := range g.Services {
		service := nomad.Service{Name: s.Name}
		if sidecar := s.Connect.SidecarService; sidecar != nil {
			service.Sidecar = &nomad.Sidecar{Port: nomad.PortRef{Text: sidecar.Port}}
		}
		in.Services = append(in.Services, service)
	}
	for _, t := range g.Tasks {
		in.TaskMeta[t.Name], in.Constraints = settings(t.Meta), append(in.Constraints, t.Constraints...)
	}
	return in
}

func (n network) rulesInput() (all []nomad.Port) {
	for i, p := range n.ports() {
		if i >= len(n.ReservedPorts) {
			p.Value = 0
		}
		all = append(all, nomad.Port{Label: p.Label, Static: p.Value, To: p.To, HostNetwork: p.HostNetwork, IgnoreCollision: p.IgnoreCollision})
	}
	return all
}

func settings(meta map[string]string) []nomad.Setting {
	var all []nomad.Setting
	for _, key := range slices.Sorted(maps.Keys(meta)) {
		all = append(all, nomad.Setting{Key: key, Value: meta[key]})
	}
	return all
}

// isolated reports whether the group's allocations have an address of their own.
func (g group) isolated() bool { return len(g.Networks) > 0 && nomad.IsIsolated(g.Networks[0].Mode) }

type allocation struct {
	ID, Name, NodeID, NodeName, TaskGroup     string
	ClientStatus, DesiredStatus, DeploymentID string
	ModifyIndex                               uint64
	Job                                       job
	DeploymentStatus                          struct {
		Healthy *bool
		Canary  bool
	}
	NetworkStatus      struct{ Address, AddressIPv6 string }
	AllocatedResources allocated

	// listed are its services in Nomad's own catalog, kept until the allocation changes.
	listed []nomadapi.ServiceRegistration
}

type allocated struct {
	Shared struct {
		Ports    []nomadapi.PortMapping
		Networks []network
	}
	Tasks map[string]resources
}

// ended reports whether the allocation's client has seen it end. A lost one may
// still run behind a partition.
func (a *allocation) ended() bool {
	return a.ClientStatus == nomadapi.AllocClientStatusComplete || a.ClientStatus == nomadapi.AllocClientStatusFailed
}
