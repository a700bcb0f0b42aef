package kube

import (
	"cmp"
	"slices"
	"strconv"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest/model"
)

// Expose takes out the ports that Thundernetes gives a host port of its own choosing.
func (t *Template) Expose(chosen func(ContainerPort) bool) {
	t.Ports = slices.DeleteFunc(t.Ports, func(p ContainerPort) bool {
		protocol, err := api.ParseProtocol(p.Protocol)
		if err != nil || !chosen(p) {
			return false
		}
		port := api.Port{Name: cmp.Or(p.Name, "exposed"+strconv.Itoa(len(t.exposed))), Protocol: protocol, Policy: api.PolicyDynamic, TargetPort: p.Number}
		t.exposed = append(t.exposed, model.Port{Port: port, Source: p.Source})
		return true
	})
}

func placeExposedPorts(pl *model.Placement, all []model.Port) {
	for _, p := range all {
		pl.Add(p, api.Range{}).Audience = "unknown (Thundernetes picks)"
		pl.Notef(model.Unguarded, p.Source, "port %q: Thundernetes picks its host port between its MIN_PORT and MAX_PORT, 10000-12000 by default, and Berth guards that only if a range holds it", p.Name)
	}
}
