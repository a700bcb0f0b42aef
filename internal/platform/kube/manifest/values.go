package manifest

import (
	"errors"
	"io"

	"go.yaml.in/yaml/v3"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/kube"
	"github.com/berth/berth/internal/yamldoc"
)

// The chart's own minPort and maxPort.
const (
	chartMinPort = 7000
	chartMaxPort = 8000
)

// ImportRanges reads the port ranges in the Helm values of Agones. The values
// say nothing of sources, so every range comes out closed.
func ImportRanges(name string, data []byte) ([]api.Range, error) {
	var ranges []api.Range
	err := yamldoc.Each(name, data, func(doc yamldoc.Node) {
		values := doc.Get("gameservers")
		if !values.Exists() && doc.Get("agones").IsMap() {
			values = doc.Get("agones", "gameservers") // Agones as a subchart
		}
		if !values.Exists() {
			return
		}
		if ranges != nil {
			values.Failf("a second document sets gameservers; import one at a time")
		}
		ranges = readValues(values)
	})
	if err == nil && ranges == nil {
		err = yamldoc.Source{File: name}.Errorf("found no gameservers section; give the values of the Agones chart, as `helm get values --all` prints them")
	}
	return ranges, err
}

// ExportRanges writes the Helm values that give Agones the ranges which it manages.
func ExportRanges(w io.Writer, ranges []api.Range) error {
	theirs, err := kube.AgonesRangesOf(ranges)
	if err != nil {
		return err
	}
	type gameServers struct {
		MinPort    api.HostPort        `yaml:"minPort"`
		MaxPort    api.HostPort        `yaml:"maxPort"`
		Additional map[string]spanEnds `yaml:"additionalPortRanges"`
	}
	values := gameServers{theirs[api.DefaultRange].First, theirs[api.DefaultRange].Last, map[string]spanEnds{}}
	for name, span := range theirs {
		if name != api.DefaultRange {
			values.Additional[name] = spanEnds(span)
		}
	}
	out := yaml.NewEncoder(w)
	out.SetIndent(2)
	return errors.Join(out.Encode(map[string]gameServers{"gameservers": values}), out.Close())
}

// spanEnds is written as [FIRST, LAST].
type spanEnds api.Span

// MarshalYAML implements [yaml.Marshaler].
func (s spanEnds) MarshalYAML() (any, error) {
	var list yaml.Node
	err := list.Encode([]api.HostPort{s.First, s.Last})
	list.Style = yaml.FlowStyle
	return &list, err
}

type importer struct {
	ranges []api.Range
	places []yamldoc.Node
}

func readValues(values yamldoc.Node) []api.Range {
	var im importer
	// This list was proposed to replace minPort and maxPort; the other forms add to them.
	replacing := values.Get("ranges").Items()
	low, high := values.Get("minPort"), values.Get("maxPort")
	if len(replacing) == 0 || low.Exists() || high.Exists() {
		im.add(low, api.DefaultRange, portOr(low, chartMinPort), portOr(high, chartMaxPort))
	}
	for _, item := range replacing {
		im.addItem(item, "minPort", "maxPort")
	}
	for _, item := range values.Get("alternatePortRanges").Items() {
		im.addItem(item, "min", "max")
	}
	if additional := values.Get("additionalPortRanges"); !additional.IsList() || len(additional.Items()) > 0 {
		for _, entry := range additional.Entries() {
			if ends := entry.Items(); len(ends) == 2 {
				im.add(entry, entry.Key(), ends[0].Port(), ends[1].Port())
			} else if entry.Exists() { // null is how Helm removes a key
				entry.Failf("range %.80q must be [FIRST, LAST], such as [9000, 9099]", entry.Key())
			}
		}
	}
	ranges, err := api.NormalizeRanges(im.ranges)
	if err != nil {
		if i, ok := yamldoc.FieldIndex(err); ok {
			values = im.places[i]
		}
		values.Failf("%w", err)
	}
	return ranges
}

func portOr(n yamldoc.Node, fallback int) int {
	if !n.Exists() {
		return fallback
	}
	return n.Port()
}

func (im *importer) addItem(item yamldoc.Node, low, high string) {
	item.Only("name", low, high)
	if !item.Get(low).Exists() || !item.Get(high).Exists() {
		item.Failf("a range needs name, %s and %s", low, high)
	}
	im.add(item, item.Get("name").Text(), item.Get(low).Port(), item.Get(high).Port())
}

func (im *importer) add(at yamldoc.Node, name string, first, last int) {
	im.places = append(im.places, at)
	im.ranges = append(im.ranges, api.Range{
		Name:      name,
		Ports:     api.Spans{{First: api.HostPort(first), Last: api.HostPort(last)}},
		ManagedBy: api.ManagedByAgones,
	})
}
