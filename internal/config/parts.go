package config

import (
	"maps"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/yamldoc"
)

// Parts reads sources and ranges that stand in other files than a berth.yaml,
// by its rules. Add all sources first. The zero value is ready.
type Parts struct {
	defined map[string]api.NamedSource
	named   namedSources
}

// AddSources reads a map such as berth.yaml's "sources". A name replaces an earlier one.
func (p *Parts) AddSources(n yamldoc.Node) {
	if p.defined == nil {
		p.defined, p.named = map[string]api.NamedSource{}, namedSources{}
	}
	defined, named := readSources(n, "")
	for _, source := range defined {
		p.defined[source.Name] = source
	}
	maps.Copy(p.named, named)
}

// Sources returns those that were added, by name.
func (p *Parts) Sources() (all []api.NamedSource) {
	for _, name := range slices.Sorted(maps.Keys(p.defined)) {
		all = append(all, p.defined[name])
	}
	return all
}

// Range reads one range, which gets this name unless it has its own.
func (p *Parts) Range(n yamldoc.Node, name string) api.Range {
	r := p.named.readRange(n)
	if r.Name == "" {
		r.Name = name
	}
	r, err := r.Normalize()
	n.Check(err)
	return r
}
