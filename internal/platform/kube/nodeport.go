package kube

import (
	"cmp"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/ports"
	"github.com/berth/berth/internal/yamldoc"
)

// NodePort is a Service's port on every node.
type NodePort struct {
	Name, Protocol string
	// Number is zero if Kubernetes picks it.
	Number api.HostPort
	Source yamldoc.Source
}

// DescribeNodePorts gives a Service's workload its ports and rules.
func DescribeNodePorts(w *model.Workload, all []NodePort) {
	for i, p := range all {
		if strings.EqualFold(p.Protocol, "sctp") {
			w.Notef(model.UnsupportedProtocol, p.Source, "%s", model.NoSCTP)
			continue
		}
		port, err := api.Port{Name: cmp.Or(p.Name, model.Positional(i)), Protocol: api.Protocol(p.Protocol), HostPort: p.Number}.Normalize()
		if port.Range = ""; err != nil {
			w.Notef(model.InvalidPort, p.Source, "%v", err)
			continue
		}
		w.Ports = append(w.Ports, model.Port{Port: port, Source: p.Source, EveryNode: true})
	}
	w.Rules = nodePorts(w.Ports)
}

type nodePorts []model.Port

// Place implements [model.Rules].
func (all nodePorts) Place(ranges ports.Ranges) (pl model.Placement) {
	for _, p := range all {
		r, _ := ranges.At(p.Port)
		switch {
		case p.HostPort == 0:
			pl.Add(p, api.Range{}).Pool = api.Spans{{First: 30000, Last: 32767}} // the API server's default
			pl.Notef(model.Unguarded, p.Source, "port %q: Kubernetes picks a NodePort, which is open to anyone on every node; use a Service of type ClusterIP, or guard it in another firewall", p.Name)
		case r.Name == "":
			pl.Add(p, r)
			pl.Notef(model.Unguarded, p.Source, "port %q: NodePort %d is in no range, so it is open to anyone on every node; use a Service of type ClusterIP, or guard it in another firewall", p.Name, p.HostPort)
		default:
			pl.Add(p, r).Audience = "unknown (kube-proxy decides)"
			pl.Notef(model.Unguarded, p.Source, "port %q: NodePort %d is in range %q, but Berth neither claims a Service's ports nor vouches for their sources; keep the ranges clear of NodePorts", p.Name, p.HostPort, r.Name)
		}
	}
	return pl
}
