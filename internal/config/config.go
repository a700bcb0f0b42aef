// Package config reads and writes berth.yaml. It is strict, because a mistake
// that passed in silence could open a range wider than was meant.
package config

import (
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/yamldoc"
)

// File is a checked berth.yaml.
type File struct {
	// Sources and Ranges are normalized. A source has its networks, unless the servers refresh it.
	Sources   []api.NamedSource
	Ranges    []api.Range
	Services  []api.ServicePolicy
	Workloads []Workload
	// Settings are normalized, and have the secret that the file names.
	Settings api.Settings
}

// Load reads the berth.yaml at path.
func Load(path string) (File, error) {
	data, err := yamldoc.ReadFile(path)
	if err != nil {
		return File{}, err
	}
	return ParseIn(filepath.Dir(path), path, data)
}

// Parse reads a berth.yaml that has no files beside it. Errors start with name and the line.
func Parse(name string, data []byte) (File, error) { return ParseIn("", name, data) }

// ParseIn is [Parse] for a berth.yaml whose lists are in dir.
func ParseIn(dir, name string, data []byte) (File, error) {
	var file File
	documents := 0
	err := yamldoc.Each(name, data, func(doc yamldoc.Node) {
		if documents++; documents > 1 {
			doc.Failf("a second document starts here, but berth.yaml is one; merge them")
			return
		}
		file = readFile(doc, dir)
	})
	if err != nil {
		return File{}, err
	}
	if documents == 0 {
		// More likely a failed download or template than a wish to prune every range.
		return File{}, yamldoc.Source{File: name}.Errorf("the file is empty; list your ranges, or write ranges: [] for none")
	}
	return file, nil
}

func readFile(doc yamldoc.Node, dir string) File {
	keys := []string{"sources", "ranges", "services", "workloads", "signIn", "trustedProxies"}
	for _, entry := range doc.Entries() {
		// Keys that start with x- are a home for anchors, as in Compose files.
		if key := entry.Key(); !slices.Contains(keys, key) && !strings.HasPrefix(key, "x-") {
			entry.Failf("unknown key %.80q; did you mean %q? The keys here are %s", key, yamldoc.Nearest(key, keys), strings.Join(keys, ", "))
			break
		}
	}
	defined, sources := readSources(filled(doc.Get("sources")), dir)
	ranges, err := api.NormalizeRanges(each(filled(doc.Get("ranges")), sources.readRange))
	doc.Check(err)
	file := File{Sources: defined, Ranges: ranges, Services: readServices(filled(doc.Get("services"))), Workloads: readWorkloads(doc.Get("workloads"))}
	file.Settings = readSettings(doc, dir, sources)
	// A file of workloads alone relies on a cluster's ranges, and so on its sources.
	if doc.Get("ranges").Written() || doc.Get("sources").Written() {
		sources.checkPorts(doc.Get("workloads"), file.Workloads)
	}
	return file
}

func (sources namedSources) readRange(n yamldoc.Node) api.Range {
	n.Only("name", "ports", "protocol", "allow", "deny", "exempt", "permit", "cooldown", "nodes", "managedBy", "open", "network", "guardTarget", "grantable", "perSource", "blockSize", "namespaces")
	r := api.Range{
		Name:       n.Get("name").Text(),
		Ports:      readSpans(n.Get("ports")),
		Allow:      sources.expand(n.Get("allow")),
		Protocol:   api.Protocol(filled(n.Get("protocol")).Word()),
		Deny:       sources.expand(filled(n.Get("deny"))),
		Exempt:     sources.expand(filled(n.Get("exempt"))),
		Permit:     sources.expand(filled(n.Get("permit"))),
		Nodes:      readMap(filled(n.Get("nodes"))),
		ManagedBy:  api.Manager(filled(n.Get("managedBy")).Word()),
		Open:       api.Open(filled(n.Get("open")).Word()),
		BlockSize:  positive(n.Get("blockSize")),
		Namespaces: each(filled(n.Get("namespaces")), yamldoc.Node.Text),
	}
	if permit := n.Get("permit"); permit.IsList() && len(r.Permit) == 0 {
		permit.Failf("an empty permit would mean the same as allow; remove the key, or write permit: [none]")
	}
	if namespaces := n.Get("namespaces"); namespaces.IsList() && len(r.Namespaces) == 0 {
		namespaces.Failf("an empty namespaces would let every namespace in; name some, or remove the key")
	}
	if cooldown := filled(n.Get("cooldown")); cooldown.Exists() {
		r.Cooldown = new(api.Duration)
		cooldown.Unmarshal(r.Cooldown)
	}
	if guard := filled(n.Get("guardTarget")); guard.Exists() {
		r.GuardTarget = new(guard.Bool())
	}
	filled(n.Get("grantable")).Unmarshal(&r.Grantable)
	if limits := filled(n.Get("perSource")); limits.Exists() {
		limits.Only("flows", "packetsPerSecond")
		r.PerSource = api.PerSource{Flows: positive(limits.Get("flows")), PacketsPerSecond: positive(limits.Get("packetsPerSecond"))}
	}
	filled(n.Get("network")).Unmarshal(&r.Network)
	return r
}

func readSpans(n yamldoc.Node) api.Spans {
	var text string
	if n.IsList() {
		text = strings.Join(each(n, yamldoc.Node.Text), ",")
	} else {
		text = n.Text()
	}
	if strings.EqualFold(strings.TrimSpace(text), "other") {
		return api.OtherPorts()
	}
	spans, err := api.ParseSpans(text)
	n.Check(err)
	return spans
}

func readServices(list yamldoc.Node) []api.ServicePolicy {
	seen := map[string]bool{}
	return each(list, func(n yamldoc.Node) api.ServicePolicy {
		n.Only("name", "allowFrom")
		policy := api.ServicePolicy{Name: n.Get("name").Text(), AllowFrom: append([]string{}, each(n.Get("allowFrom"), yamldoc.Node.Text)...)}
		n.Check(policy.Validate())
		if seen[policy.Name] {
			n.Failf("service %q is listed twice; merge the two", policy.Name)
		}
		seen[policy.Name] = true
		return policy
	})
}

// filled refuses a key that is written with no value, as happens when a
// template's variable is unset or the lines below it are indented wrongly.
func filled(n yamldoc.Node) yamldoc.Node {
	if n.Written() && (!n.Exists() || n.IsScalar() && n.Word() == "") {
		n.Failf("%s has no value; give it one, or remove it", n.Key())
	}
	return n
}

// each reads the items of a list, none of which may be null.
func each[T any](list yamldoc.Node, read func(yamldoc.Node) T) []T {
	var out []T
	for _, item := range list.Items() {
		if !item.Exists() {
			filled(item)
		}
		if out = append(out, read(item)); list.Failed() {
			break
		}
	}
	return out
}

func readMap(n yamldoc.Node) map[string]string {
	entries := n.Entries()
	if len(entries) == 0 {
		return nil
	}
	out := make(map[string]string, len(entries))
	for _, entry := range entries {
		if !entry.Exists() {
			entry.Failf(`%.80s has no value; write "" for an empty one`, entry.Key())
		}
		out[entry.Key()] = entry.Text()
	}
	return out
}
