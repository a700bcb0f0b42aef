package config

import (
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/netlist"
	"github.com/berth/berth/internal/yamldoc"
)

// namedSources has what each name under the key "sources" stands for in a range:
// the items of a plain list, and for any other source its name.
type namedSources map[string][]api.Source

// readSources reads files from dir, or refuses them if that is empty.
func readSources(n yamldoc.Node, dir string) (defined []api.NamedSource, all namedSources) {
	all = namedSources{}
	for _, entry := range n.Entries() {
		source, items := readNamedSource(filled(entry), dir)
		source, err := source.Normalize()
		if entry.Check(err); entry.Failed() {
			break
		}
		if _, twice := all[source.Name]; twice {
			entry.Failf("source %q is defined twice, since names ignore letter case; keep one", source.Name)
		}
		defined, all[source.Name] = append(defined, source), items
	}
	return defined, all
}

func readNamedSource(n yamldoc.Node, dir string) (source api.NamedSource, inRange []api.Source) {
	const forms = "a list such as [10.1.0.0/24], or one of {dns: NAME}, {url: URL}, {file: FILE} and {interface: NAME}"
	source.Name = n.Key()
	if n.IsList() {
		inRange = each(n, func(item yamldoc.Node) api.Source { return readListItem(item, n.Key()) })
		source.Networks = api.NewNetworkSet(api.Networks(inRange)...)
		if strings.EqualFold(n.Key(), string(api.SidecarCallers)) {
			inRange = []api.Source{api.SidecarCallers} // it is the name that opens sidecars
		}
		return source, inRange
	}
	if !n.IsMap() {
		n.Failf("source %.80q must be %s", n.Key(), forms)
		return source, nil
	}
	n.Only("dns", "url", "every", "file", "interface")
	text := func(key string) string { return strings.TrimSpace(filled(n.Get(key)).Text()) }
	source.DNS, source.URL, source.Interface, source.File = text("dns"), text("url"), text("interface"), text("file")
	if every := filled(n.Get("every")); every.Exists() {
		source.Every = api.Duration(duration(every, 0))
	}
	switch path := source.File; {
	case source.DNS+source.URL+source.Interface+path == "":
		n.Failf("source %.80q must be %s", n.Key(), forms)
	case path != "" && dir == "":
		n.Get("file").Failf("there are no files beside this berth.yaml; publish the list and write {url: URL}, or define it with berth apply")
	case path != "":
		if !filepath.IsAbs(path) {
			path = filepath.Join(dir, path)
		}
		var err error
		if source.Networks, err = netlist.ReadFile(path); err != nil {
			n.Get("file").Failf("source %.80q: %v", n.Key(), err)
		}
	}
	return source, []api.Source{api.Source(strings.ToLower(n.Key()))}
}

func readListItem(n yamldoc.Node, list string) api.Source {
	source := api.Source(strings.TrimSpace(n.Text()))
	if source.IsName() {
		n.Failf("%.80q is not an address or a CIDR; one list of sources cannot name another. For an interface, write %s: {interface: %.80[1]s}", source, list)
	}
	n.Check(source.Check())
	_, err := source.Prefixes()
	n.Check(err)
	return source
}

// expand reads a list of sources and names.
func (sources namedSources) expand(list yamldoc.Node) []api.Source {
	return slices.Concat(each(list, func(item yamldoc.Node) []api.Source {
		if item.IsMap() {
			item.Failf("a source is defined at the top of berth.yaml, as in sources: {vpn: {interface: tailscale0}}; use only its name here")
		}
		source := api.Source(strings.TrimSpace(item.Text()))
		if sources.check(item, source); source.IsName() {
			return sources[strings.ToLower(string(source))]
		}
		return []api.Source{source}
	})...)
}

// check refuses what is neither a network nor a name that the file defines.
func (sources namedSources) check(at yamldoc.Node, source api.Source) {
	at.Check(source.Check())
	name := strings.ToLower(string(source))
	if _, known := sources[name]; known || !source.IsName() {
		return
	}
	const unknown = "source %.80q is not an address, a CIDR, or a name under sources; "
	nearest := yamldoc.Nearest(name, append(slices.Sorted(maps.Keys(sources)), string(api.AnySource)))
	if yamldoc.Resembles(name, nearest) {
		at.Failf(unknown+"did you mean %q?", source, nearest)
	}
	at.Failf(unknown+"for an interface, define sources: {vpn: {interface: %.80[1]s}} and use the name vpn here. For networks, define sources: {%.80[1]s: [10.1.0.0/24]}", source)
}

// checkPorts checks the sources of the workloads' ports.
func (sources namedSources) checkPorts(list yamldoc.Node, workloads []Workload) {
	if list.Failed() {
		return
	}
	for i, workload := range list.Items() {
		for j, port := range workload.Get("ports").Items() {
			for _, source := range workloads[i].Ports[j].Allow {
				sources.check(port, source)
			}
		}
	}
}
