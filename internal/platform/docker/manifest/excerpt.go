package manifest

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/compose-spec/compose-go/v2/types"
	"go.yaml.in/yaml/v3"

	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/platform/docker"
	"github.com/berth/berth/internal/yamldoc"
)

// maxPorts limits a file's ports once its spans are expanded, which the loader does one by one.
const maxPorts = yamldoc.MaxNodes / 5

// excerpt is the part of a Compose file that bears on ports. The loader gets
// only that, so a password that is not set or a missing env_file does no harm.
// The loader knows no lines, so the excerpt keeps them.
type excerpt struct {
	File
	root *yaml.Node
	vars fileVariables
	// followFiles is false if include, and extends with a file, are left out.
	followFiles bool
	// otherFile is the first place that refers to another file, and zero if none does.
	otherFile yamldoc.Source
	places    map[string]*servicePlaces
	ports     int
	// networks is the file's map of them.
	networks yamldoc.Node
}

// servicePlaces says where a service and its ports are written.
type servicePlaces struct {
	source  yamldoc.Source
	entries map[portKey]entry
}

// entry is an item of ports or expose. It is zero for an inherited one.
type entry struct {
	position int
	source   yamldoc.Source
}

// portKey finds the entry that a loaded port comes from.
type portKey struct {
	target                 uint32
	protocol, host, hostIP string
	published              bool
}

func keyOf(p types.ServicePortConfig, published bool) portKey {
	return portKey{p.Target, strings.ToLower(cmp.Or(p.Protocol, "tcp")), p.Published, p.HostIP, published}
}

func newExcerpt(doc yamldoc.Node, vars fileVariables, followFiles bool) *excerpt {
	e := &excerpt{root: newMap(), vars: vars, followFiles: followFiles, places: map[string]*servicePlaces{}, networks: doc.Peek("networks")}
	e.path, e.extends = pathFrom("", doc.Source().File), map[string]serviceKey{}
	if include := doc.Get("include"); include.Exists() && followFiles {
		e.otherFile = include.Source()
		put(e.root, "include", e.copyAll(include))
		for _, item := range include.Children() {
			if item.IsMap() {
				item = item.Peek("path")
			}
			for _, path := range append(item.Children(), item) {
				if path.IsScalar() {
					e.includes = append(e.includes, e.pathOf(path))
				}
			}
		}
	}
	services := newMap()
	for _, s := range doc.Get("services").Entries() {
		put(services, s.Key(), e.copyService(s))
	}
	put(e.root, "services", services)
	return e
}

// pathOf returns the file that a value names. The loader reports a wrong one.
func (e *excerpt) pathOf(n yamldoc.Node) string {
	name, _, _ := e.vars.expand(n.Text())
	return pathFrom(e.path, name)
}

// joinsHostNetwork reports whether a service is on the network named host, which is how a Swarm stack says network_mode.
func (e *excerpt) joinsHostNetwork(s yamldoc.Node) bool {
	joined := s.Peek("networks")
	return slices.ContainsFunc(joined.Children(), func(n yamldoc.Node) bool {
		key := n.Key()
		if joined.IsList() && n.IsScalar() {
			key = n.Text()
		}
		network := e.networks.Peek(key)
		for _, name := range []yamldoc.Node{network.Peek("name"), network.Peek("external", "name")} {
			if name.IsScalar() {
				return name.Text() == "host"
			}
		}
		return key == "host" && network.Peek("external").Exists()
	})
}

func newMap() *yaml.Node { return &yaml.Node{Kind: yaml.MappingNode} }

func newText(text string) *yaml.Node {
	return &yaml.Node{Kind: yaml.ScalarNode, Value: text, Style: yaml.DoubleQuotedStyle}
}

// put adds an entry to a map, unless the value is nil.
func put(parent *yaml.Node, key string, value *yaml.Node) {
	if value != nil {
		parent.Content = append(parent.Content, newText(key), value)
	}
}

func (e *excerpt) copyService(s yamldoc.Node) *yaml.Node {
	places := &servicePlaces{source: s.Source(), entries: map[portKey]entry{}}
	e.places[s.Key()] = places
	out := newMap()
	mode := e.copyValue(s.Get("network_mode"))
	if e.joinsHostNetwork(s) {
		mode = newText("host")
	}
	put(out, "network_mode", mode)
	put(out, "scale", e.copyValue(s.Get("scale")))
	if replicas := e.copyValue(s.Get("deploy", "replicas")); replicas != nil {
		deploy := newMap()
		put(deploy, "replicas", replicas)
		put(out, "deploy", deploy)
	}
	for _, field := range s.Children() {
		if key := field.Key(); key != "ports" && strings.TrimSuffix(strings.ToLower(key), "s") == "port" {
			e.warnings = append(e.warnings, model.NotRead.At(field.Source(), "Compose has no key %q, so this is not read; write ports", key))
		}
	}
	put(out, "labels", e.copyLabels(s.Get("labels")))
	put(out, "ports", e.copyPorts(s.Get("ports"), places, true))
	put(out, "expose", e.copyPorts(s.Get("expose"), places, false))
	switch extends := s.Get("extends"); {
	case !extends.Peek("file").Exists():
		put(out, "extends", e.copyAll(extends))
	case e.followFiles:
		e.otherFile = cmp.Or(e.otherFile, extends.Source())
		e.extends[s.Key()] = serviceKey{e.pathOf(extends.Get("file")), extends.Get("service").Text()}
		put(out, "extends", e.copyAll(extends))
	}
	return out
}

// copyLabels copies those that give ports their own sources, from a map or a list of KEY=VALUE.
func (e *excerpt) copyLabels(labels yamldoc.Node) *yaml.Node {
	out := newMap()
	for _, n := range labels.Children() {
		if labels.IsMap() && docker.IsAllowLabel(n.Key()) {
			if !n.Exists() {
				put(out, n.Key(), newText(""))
			}
			put(out, n.Key(), e.copyValue(n))
		} else if labels.IsList() && n.IsScalar() && docker.IsAllowLabel(n.Text()) && e.copyValue(n) != nil {
			key, value, _ := strings.Cut(n.Text(), "=")
			put(out, key, newText(value))
		}
	}
	if len(out.Content) == 0 {
		return nil
	}
	return out
}

// copyAll copies a tree with its aliases and merge keys resolved.
func (e *excerpt) copyAll(n yamldoc.Node) *yaml.Node {
	switch {
	case n.IsMap():
		out := newMap()
		for _, child := range n.Entries() {
			put(out, child.Key(), e.copyAll(child))
		}
		return out
	case n.IsList():
		out := &yaml.Node{Kind: yaml.SequenceNode}
		for _, item := range n.Items() {
			out.Content = append(out.Content, cmp.Or(e.copyAll(item), newText("")))
		}
		return out
	case n.Exists():
		return newText(n.Text())
	}
	return nil
}

// The tags with which a service takes back what it inherits.
const (
	resetTag    = "!reset"
	overrideTag = "!override"
)

// copyValue returns nil for a value that is absent, or needs a variable that is not set.
func (e *excerpt) copyValue(n yamldoc.Node) *yaml.Node {
	if !n.Exists() || n.YAML().Tag == resetTag {
		return nil
	}
	if _, ok := e.expand(n); !ok {
		return nil
	}
	return newText(n.Text())
}

// expand fills in the variables of a value. It reports false, with a warning, if one is not set.
func (e *excerpt) expand(n yamldoc.Node) (string, bool) {
	text, unset, err := e.vars.expand(n.Text())
	if err != nil {
		n.Failf("%w", err)
	}
	if unset != "" {
		e.unset = append(e.unset, model.NotRead.At(n.Source(),
			"variable %s is not set, so %.80q is left out; set it in the environment or in .env, or give --var %[1]s=VALUE", unset, n.Text()))
	}
	return text, err == nil && unset == ""
}

func (e *excerpt) copyPorts(list yamldoc.Node, places *servicePlaces, published bool) *yaml.Node {
	if !list.Exists() {
		return nil
	}
	out := &yaml.Node{Kind: yaml.SequenceNode}
	if tag := list.YAML().Tag; tag == resetTag || tag == overrideTag {
		out.Tag = tag
	}
	if out.Tag == resetTag {
		return out
	}
	for i, item := range list.Items() {
		copied, declared := e.copyPort(item)
		e.ports += len(declared)
		if e.ports > maxPorts {
			item.Failf("the file has more than %d ports once its spans are expanded, which is the limit; split it", maxPorts)
		}
		if item.Failed() {
			break
		}
		for _, p := range declared {
			places.entries[keyOf(p, published)] = entry{position: i + 1, source: item.Source()}
		}
		if copied != nil {
			out.Content = append(out.Content, copied)
		}
	}
	return out
}

// copyPort returns an entry for the loader, and the ports that it will make of it.
func (e *excerpt) copyPort(item yamldoc.Node) (*yaml.Node, []types.ServicePortConfig) {
	if item.IsMap() {
		return e.copyLongPort(item)
	}
	text, ok := e.expand(item)
	if !ok {
		return nil, nil
	}
	declared, err := types.ParsePortConfig(text)
	if err != nil {
		item.Failf("port %.80q: %.200v; write [[IP:]HOST:]CONTAINER[/PROTOCOL]", text, err)
	}
	return newText(item.Text()), declared
}

func (e *excerpt) copyLongPort(item yamldoc.Node) (*yaml.Node, []types.ServicePortConfig) {
	out, values := newMap(), map[string]string{}
	for _, field := range item.Entries() {
		switch key := field.Key(); {
		case strings.HasPrefix(key, "x-") || key == "mode" || key == "app_protocol" || !field.Exists():
		case key == "target" || key == "published" || key == "host_ip" || key == "protocol" || key == "name":
			text, ok := e.expand(field)
			if !ok {
				return nil, nil
			}
			values[key] = text
			put(out, key, newText(field.Text()))
		default:
			field.Failf("unknown key %.80q in a port; the keys are target, published, host_ip, protocol, name, app_protocol and mode", key)
		}
	}
	target, err := strconv.ParseUint(values["target"], 10, 16)
	if err != nil {
		item.Get("target").Failf("target %.60q is not a port; give the container's port", values["target"])
	}
	return out, []types.ServicePortConfig{{Target: uint32(target), Published: values["published"], HostIP: values["host_ip"], Protocol: values["protocol"]}}
}
