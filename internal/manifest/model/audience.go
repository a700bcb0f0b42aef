package model

import (
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
)

// audience says in words whom a range lets in to a port.
func audience(p api.Port, r api.Range) string {
	who := api.Audience(ports.Admitted(p, r))
	if len(r.Deny) == 0 || ports.Closed(p) || len(ports.Admitted(p, r)) == 0 {
		return who
	}
	return who + " but not " + api.Audience(r.Deny)
}

// audienceIn is audience for a port that one range does not guard alone. Open says that they leave some of it out.
func audienceIn(p api.Port, in ports.Ranges, open bool) string {
	var parts []string
	for _, r := range in {
		parts = append(parts, audience(p, r)+" "+placeOf(r))
	}
	if open {
		parts = append(parts, "else anyone (unguarded)")
	}
	return strings.Join(parts, "; ")
}

// placeOf says in words what tells a range from others that have its numbers.
func placeOf(r api.Range) string {
	var parts []string
	if r.Protocol != "" {
		parts = append(parts, "by "+string(r.Protocol))
	}
	if r.Network.IsValid() {
		parts = append(parts, "at "+r.Network.String())
	}
	if len(parts) == 0 {
		return "elsewhere"
	}
	return strings.Join(parts, " ")
}

// CheckAllow refuses the own sources that the ranges do not permit. Such a port
// is closed, as a container's is. A port that has been refused already is passed over.
func (pl *Placement) CheckAllow(sources api.NamedSources) {
	for i := range pl.Ports {
		p := &pl.Ports[i]
		if p.Audience == "" || p.HostAddress.IsLoopback() || len(p.Allow) == 0 {
			continue
		}
		if len(p.In) == 0 && pl.Published {
			pl.Notef(NotPermitted, p.Source, "port %q is closed: it has sources of its own, and is in no range; add a range that holds it, or one with ports: other and a permit", p.Name)
			p.Allow, p.Audience = []api.Source{api.NoSource}, api.Audience(nil)
		} else if len(p.In) == 0 {
			pl.Notef(NotPermitted, p.Source, "port %q is in no range, so Berth cannot keep it to its own sources, and it is open to anyone; add a range that holds it", p.Name)
			p.Allow = []api.Source{api.NoSource}
		} else if err := ports.CheckAllow(p.Port.Port, p.In, sources); err != nil {
			pl.Notef(NotPermitted, p.Source, "port %q is closed: %v", p.Name, err)
			p.Allow, p.Audience = []api.Source{api.NoSource}, api.Audience(nil)
		}
	}
}
