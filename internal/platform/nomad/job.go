// Package nomad holds the port rules of Nomad jobs. It does no I/O. Package
// manifest feeds it files and package adapter feeds it the API's jobs, so
// `berth plan`, the rewrite and the sync reach the same verdict.
package nomad

import (
	"cmp"
	"strings"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/yamldoc"
)

// MetaPrefix starts the key of a group's meta that holds a port's options.
const MetaPrefix = "berth_port_"

// Job is the part of a job that bears on ports, as it is written. Here and in
// the types below, a Source is zero unless the job was read from a file.
type Job struct {
	ID, Name, Namespace string
	Meta                []Setting
	Groups              []Group
	// These keep the job's groups to some nodes.
	NodePool    string
	Datacenters []string
	Constraints []Constraint
}

// Setting is one key of a meta.
type Setting struct {
	Key, Value string
	Source     yamldoc.Source
}

// Group is a task group.
type Group struct {
	Name   string
	Source yamldoc.Source
	// Mode is that of the group's network. Empty means host.
	Mode string
	Meta []Setting
	// TaskMeta holds the meta of each task, by the task's name.
	TaskMeta map[string][]Setting
	// Ports, Services and Constraints are the group's own, and then its tasks'.
	Ports       []Port
	Services    []Service
	Constraints []Constraint
}

// Isolated reports whether the group's allocations have an address of their own.
func (g Group) Isolated() bool { return IsIsolated(g.Mode) }

// IsIsolated reports whether a network mode gives an allocation an address of its own.
func IsIsolated(mode string) bool {
	mode = strings.ToLower(mode)
	return mode == "bridge" || strings.HasPrefix(mode, "cni/")
}

func (g Group) onHost() bool { return g.Mode == "" || strings.EqualFold(g.Mode, "host") }

// Port is a port of a network.
type Port struct {
	Label  string
	Source yamldoc.Source
	// Task is set for a port in a task's resources.
	Task string
	// Static is zero for a dynamic port. To may be SameNumber.
	Static, To      int
	HostNetwork     string
	IgnoreCollision bool
}

// SameNumber is the value of To that maps a dynamic port to itself.
const SameNumber = -1

// network returns the port's host network, which is empty for Nomad's default one.
func (p Port) network() string {
	if p.HostNetwork == "default" {
		return ""
	}
	return p.HostNetwork
}

// PortRef is a label or a literal number. Text is empty if it is omitted.
type PortRef struct {
	Text   string
	Source yamldoc.Source
}

// Service is a service of a group or a task.
type Service struct {
	Name   string
	Source yamldoc.Source
	// Task is set for a task's service.
	Task   string
	Port   PortRef
	Tags   []string
	Checks []Check
	// Sidecar is nil for a service without a sidecar_service.
	Sidecar *Sidecar
	Gateway Gateway
}

// Check is a health check.
type Check struct {
	// Type is in lower case.
	Type, Path        string
	Port              PortRef
	Expose            bool
	Interval, Timeout time.Duration
}

// Sidecar is a sidecar_service.
type Sidecar struct {
	Port      PortRef
	LocalPort int
	Upstreams []api.Upstream
	// Exposed are the listener ports of the paths that the proxy exposes.
	Exposed []PortRef
}

// Gateway is a service's Consul gateway, and zero if it is none.
type Gateway struct {
	Terminating, Mesh bool
	Listeners         []Listener
}

// Listener is a listener of an ingress gateway.
type Listener struct {
	Port   int
	Source yamldoc.Source
}

// Scope returns the run-time variables that the job decides for a group.
func (j Job) Scope(g Group) Scope {
	return Scope{JobID: j.ID, JobName: cmp.Or(j.Name, j.ID), Group: g.Name, Meta: metaMap(g.Meta), JobMeta: metaMap(j.Meta)}
}

func metaMap(meta []Setting) map[string]string {
	values := make(map[string]string, len(meta))
	for _, m := range meta {
		values[m.Key] = m.Value
	}
	return values
}
