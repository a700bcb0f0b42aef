// Package prometheus renders endpoints for Prometheus's HTTP service discovery.
package prometheus

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/discovery"
)

// TargetGroup is one TCP port of one claim.
type TargetGroup struct {
	Targets []string          `json:"targets"`
	Labels  map[string]string `json:"labels"`
}

// Filter narrows the targets. Empty fields match everything.
type Filter struct {
	Service string
	// Port is a port's name or alias.
	Port string
	Side discovery.Side
}

// Targets lists the ready TCP ports that match. A port with aliases is listed
// once, or it would be scraped twice.
func Targets(src discovery.Source, f Filter) ([]TargetGroup, error) {
	if err := discovery.Available(src); err != nil {
		return nil, err
	}
	services := []string{f.Service}
	if f.Service == "" {
		services = src.ServiceNames()
	}
	groups := []TargetGroup{}
	for _, service := range services {
		for _, in := range discovery.Instances(src, service) {
			for _, p := range in.Ports {
				to, ok := in.Dial(p, f.Side)
				if ok && p.Protocol.Overlaps(api.TCP) && slices.Contains(p.Names(), cmp.Or(f.Port, p.Name)) {
					groups = append(groups, TargetGroup{[]string{to.String()}, labels(in, p)})
				}
			}
		}
	}
	return groups, nil
}

func labels(in discovery.Instance, p api.Port) map[string]string {
	const prefix = "__meta_berth_"
	out := map[string]string{
		prefix + "service":    in.Service,
		prefix + "claim":      in.Name,
		prefix + "node":       in.Node,
		prefix + "port":       p.Name,
		prefix + "port_names": "," + strings.Join(p.Names(), ",") + ",",
		prefix + "range":      p.Range,
	}
	for kind, own := range map[string]api.Labels{"label_": in.Labels, "node_label_": in.Host.Labels} {
		// In order, so that the same key wins every time that two fold into one.
		for _, key := range slices.Sorted(maps.Keys(own)) {
			out[prefix+kind+strings.ToLower(api.EnvName(key))] = own[key]
		}
	}
	return out
}
