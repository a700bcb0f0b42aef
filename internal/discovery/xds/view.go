package xds

import (
	"maps"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/discovery"
)

// View is the cluster as one build of a resource sees it. It notes what is read.
type View struct {
	src     discovery.Source
	targets *targetIndex

	services   []string
	allTargets bool
}

// Instances returns all the claims of a service.
func (v *View) Instances(service string) []discovery.Instance {
	v.services = append(v.services, service)
	return discovery.Instances(v.src, service)
}

// Policy returns who may call a service through its sidecars.
func (v *View) Policy(service string) (api.ServicePolicy, bool) {
	v.services = append(v.services, service)
	return v.src.Policy(service)
}

// Targets lists every port of every service: by service, then as declared.
func (v *View) Targets() []Target {
	v.allTargets = true
	return v.targets.list(v.src)
}

// targetIndex knows the ports of all services. It is filled only while a
// resource depends on it. It lists the ports of claims that are not ready too,
// so that clusters do not come and go with their health.
type targetIndex struct {
	byService map[string][]Target // nil while nobody needs it
}

func (x *targetIndex) list(src discovery.Source) []Target {
	if x.byService == nil {
		x.byService = map[string][]Target{}
		x.update(src, src.ServiceNames())
	}
	var all []Target
	for _, service := range slices.Sorted(maps.Keys(x.byService)) {
		all = append(all, x.byService[service]...)
	}
	return all
}

// update reads these services again and reports whether their ports changed.
func (x *targetIndex) update(src discovery.Source, services []string) (changed bool) {
	for _, service := range services {
		claims, _ := src.Service(service)
		targets := targetsOf(claims)
		changed = changed || !slices.Equal(targets, x.byService[service])
		if x.byService[service] = targets; len(targets) == 0 {
			delete(x.byService, service)
		}
	}
	return changed
}

func targetsOf(claims []api.Claim) []Target {
	var targets []Target
	seen := map[Target]bool{}
	for _, c := range claims {
		for _, p := range c.Ports {
			for _, name := range p.Names() {
				for _, protocol := range p.Protocol.Each() {
					if t := (Target{c.Service, name, protocol}); !seen[t] && !c.Shut(p) {
						seen[t], targets = true, append(targets, t)
					}
				}
			}
		}
	}
	return targets
}
