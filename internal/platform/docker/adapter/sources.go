package adapter

import (
	"context"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/docker"
	"github.com/berth/berth/internal/ports"
	"github.com/berth/berth/internal/wait"
)

// readSources returns the named sources by which the containers' labels are
// judged. It reads the networks of a list only after that has changed.
func (a *Adapter) readSources(ctx context.Context, containers []running, ranges ports.Ranges) (api.NamedSources, error) {
	var asked []api.Source
	needed := false
	for _, c := range containers {
		names, asks := docker.NamedIn(c.Labels)
		asked, needed = append(asked, names...), needed || asks
	}
	names := ports.NamesToCheck(asked, ranges)
	if !needed || len(names) == 0 {
		return api.NamedSources{}, nil
	}
	listed, err := a.Berth.Sources(ctx)
	if err != nil {
		return nil, err
	}
	sources := api.NamedSources{}
	for _, s := range listed {
		switch old, known := a.sources[s.Name]; {
		case !slices.Contains(names, s.Name):
			continue
		case !ports.IsFixed(s):
		case known && ports.IsFixed(old) && old.Status.Size == s.Status.Size && old.Status.Refreshed.Equal(s.Status.Refreshed):
			s = old
		default:
			if s, err = a.Berth.Source(ctx, s.Name); err != nil {
				return nil, err
			}
		}
		sources[s.Name] = s
	}
	a.sources = sources
	return sources, nil
}

// closedPorts has, by container id, the ports that a pass has closed.
type closedPorts map[string][]api.Port

// noteClosed has WatchTargets close those ports at the containers' own addresses too.
func (a *Adapter) noteClosed(claims map[string]api.Claim) {
	now := closedPorts{}
	for _, c := range claims {
		for _, p := range c.Ports {
			if id := c.Labels[idLabel]; ports.Closed(p) {
				now[id] = append(now[id], p)
			}
		}
	}
	if was := a.closed.Swap(&now); len(now)+len(*was) > 0 {
		wait.Wake(a.judged)
	}
}

// apply closes those of a container's ports that share a number with a closed one.
func (c closedPorts) apply(id string, published []api.Port) {
	for i, p := range published {
		if at := slices.IndexFunc(c[id], func(o api.Port) bool { return ports.Collide(p, o) }); at >= 0 {
			published[i].Allow = c[id][at].Allow
		}
	}
}
