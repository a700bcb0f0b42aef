package up

import (
	"context"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/config"
	"github.com/berth/berth/internal/ports"
)

// edits is how a first host's file differs from the one that it last took. In a cluster only
// that is stored, since others change ranges too. The zero edits stand for the whole file.
type edits struct{ was, is map[string]string }

func (h Host) editsOf(file config.File) edits {
	if h.Cluster == nil {
		return edits{}
	}
	return edits{h.taken().inForce(), policyOf(file).Parts}
}

func (e edits) touch(part string) bool { return e.was[part] != e.is[part] }

// laidOver returns the items that the cluster is to have of a kind.
func laidOver[T any](e edits, kind string, written, stored []T, name func(T) string) []T {
	touched := func(item T) bool { return e.touch(kind + " " + name(item)) }
	return append(slices.DeleteFunc(slices.Clone(stored), touched), only(written, touched)...)
}

func only[T any](items []T, keep func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(items), func(item T) bool { return !keep(item) })
}

// onCluster returns the file with the cluster's ranges, sources and services, where it has not edited them.
func (e edits) onCluster(file config.File, now stored, view func() api.View) config.File {
	if e.is == nil {
		return file
	}
	cluster := asFile(view())
	file.Ranges = laidOver(e, "range", file.Ranges, now.ranges, func(r api.Range) string { return r.Name })
	file.Sources = laidOver(e, "source", file.Sources, cluster.Sources, func(s api.NamedSource) string { return s.Name })
	file.Services = laidOver(e, "service", file.Services, cluster.Services, func(s api.ServicePolicy) string { return s.Name })
	return file
}

// narrow leaves out of a change that replaces everything what the edits do not call for.
func (e edits) narrow(change api.Apply, now stored) api.Apply {
	if e.is == nil {
		return change
	}
	next := ports.Ranges(change.Ranges)
	narrowed := api.Apply{
		Sources: only(change.Sources, func(s api.NamedSource) bool { return e.touch("source " + s.Name) }),
		Ranges: only(next, func(r api.Range) bool {
			old, _ := ports.Ranges(now.ranges).Named(r.Name)
			return e.touch("range "+r.Name) || digest(old) != digest(r)
		}),
		Services: only(change.Services, func(s api.ServicePolicy) bool { return e.touch("service " + s.Name) }),
	}
	if e.touch(signInPart) {
		narrowed.SignIn, narrowed.RemoveSignIn = change.SignIn, change.SignIn == nil
	}
	if e.touch(proxiesPart) {
		narrowed.TrustedProxies = append([]api.Source{}, change.TrustedProxies...)
	}
	for _, r := range now.ranges {
		if _, stays := next.Named(r.Name); !stays {
			narrowed.Remove = append(narrowed.Remove, r.Name)
		}
	}
	if len(e.removed("service")) > 0 {
		narrowed.Services, narrowed.PruneServices = change.Services, true
	}
	return narrowed
}

// removed returns the names of a kind that the file has no more.
func (e edits) removed(kind string) (names []string) {
	for part := range e.was {
		if name, ofKind := strings.CutPrefix(part, kind+" "); ofKind && e.is[part] == "" {
			names = append(names, name)
		}
	}
	return names
}

// dropSources removes those that the file has no more. The servers keep one that is in use.
func (h Host) dropSources(ctx context.Context, e edits) {
	for _, name := range e.removed("source") {
		if err := h.admin().RemoveSource(ctx, name); err != nil {
			h.Runner.Log.Warn("a source that has left the file stays in the cluster", "source", name, "reason", err)
		}
	}
}
