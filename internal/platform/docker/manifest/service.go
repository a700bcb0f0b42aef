package manifest

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/compose-spec/compose-go/v2/types"
	"go.yaml.in/yaml/v3"

	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/platform/docker"
	"github.com/berth/berth/internal/yamldoc"
)

// basePrefix begins the names under which a file gets the services of other files that it extends.
const basePrefix = "base of "

// serviceCopy copies one service of a file into the excerpt.
type serviceCopy struct {
	*excerpt
	scope scope
	doc   yamldoc.Node
	// services gets the bases that the service needs beside it.
	services *yaml.Node
	places   *servicePlaces
	// depth is above zero for such a base.
	depth int
}

func (c serviceCopy) of(s yamldoc.Node) *yaml.Node {
	out := tagged(s, newMap())
	if isReset(s) {
		return out
	}
	mode := c.copyValue(s.Get("network_mode"))
	if c.joinsHostNetwork(s) {
		mode = newText("host")
	}
	put(out, "network_mode", mode)
	put(out, "scale", c.copyValue(s.Get("scale")))
	put(out, "deploy", c.copyDeploy(s.Get("deploy")))
	for _, field := range s.Children() {
		if key := field.Key(); key != "ports" && strings.TrimSuffix(strings.ToLower(key), "s") == "port" {
			c.warnings = append(c.warnings, model.NotRead.At(field.Source(), "Compose has no key %q, so this is not read; write ports", key))
		}
	}
	put(out, "profiles", c.copyList(s.Get("profiles")))
	put(out, "labels", c.copyLabels(s.Get("labels")))
	put(out, "ports", c.copyPorts(s.Get("ports"), true))
	put(out, "expose", c.copyPorts(s.Get("expose"), false))
	put(out, "extends", c.copyExtends(s.Get("extends")))
	return out
}

func (c serviceCopy) copyDeploy(deploy yamldoc.Node) *yaml.Node {
	if !deploy.Exists() {
		return nil
	}
	out := tagged(deploy, newMap())
	put(out, "replicas", c.copyValue(deploy.Peek("replicas")))
	// Files for Compose often have the other keys too, though it does nothing with them.
	for _, n := range deploy.Children() {
		if key := n.Key(); c.swarm == "" && (key == "placement" || key == "endpoint_mode" || key == "mode" && n.Word() == "global") {
			c.swarm = fmt.Sprintf("deploy.%s at %s", key, n.Source())
		}
	}
	return out
}

// copyExtends brings a base of another file into this one, under a name that no user gives.
func (c serviceCopy) copyExtends(extends yamldoc.Node) *yaml.Node {
	name := extends
	if extends.IsMap() {
		name = extends.Get("service")
	}
	service := c.copyValue(name)
	file := extends.Peek("file")
	if service == nil {
		return nil
	}
	if !file.Exists() && c.depth == 0 {
		c.places.extends = service.Value
		return service
	}
	base := c
	base.places, base.depth = &servicePlaces{entries: map[portKey]entry{}}, c.depth+1
	var err error
	if file.Exists() {
		paths := c.paths(file, c.scope)
		if len(paths) == 0 {
			return nil
		}
		var docs []yamldoc.Node
		if docs, err = c.documents(paths[0]); len(docs) > 0 {
			base.doc, base.scope.dir = docs[0], filepath.Dir(paths[0])
		} else if err == nil {
			err = errors.New("it is empty")
		}
	}
	written := base.doc.Peek("services", service.Value)
	var copied *yaml.Node
	switch {
	case err != nil:
	case !written.Written():
		err = fmt.Errorf("it has no service %.80q", service.Value)
	case c.depth > yamldoc.MaxDepth:
		err = errors.New("the services extend each other")
	default:
		err = base.doc.Try(func() { copied = base.of(written) })
	}
	if c.warnUnread(extends, err); err != nil || copied == nil {
		return nil
	}
	c.places.bases = append(append(c.places.bases, written.Source()), base.places.bases...)
	c.places.inherit(base.places)
	hidden := fmt.Sprint(basePrefix, len(c.files), " ", len(c.services.Content))
	put(c.services, hidden, copied)
	return newText(hidden)
}

// joinsHostNetwork reports whether a service is on the network named host, which is how a Swarm stack says network_mode.
func (c serviceCopy) joinsHostNetwork(s yamldoc.Node) bool {
	joined := s.Peek("networks")
	return slices.ContainsFunc(joined.Children(), func(n yamldoc.Node) bool {
		key := n.Key()
		if joined.IsList() && n.IsScalar() {
			key = n.Text()
		}
		network := c.doc.Peek("networks", key)
		for _, name := range []yamldoc.Node{network.Peek("name"), network.Peek("external", "name")} {
			if name.IsScalar() {
				return name.Text() == "host"
			}
		}
		return key == "host" && network.Peek("external").Exists()
	})
}

// copyLabels copies those that give ports their own sources, from a map or a list of KEY=VALUE.
func (c serviceCopy) copyLabels(labels yamldoc.Node) *yaml.Node {
	out := tagged(labels, newMap())
	for _, n := range labels.Children() {
		if labels.IsMap() && docker.IsAllowLabel(n.Key()) {
			if !n.Exists() {
				put(out, n.Key(), newText(""))
			}
			put(out, n.Key(), c.copyValue(n))
		} else if labels.IsList() && n.IsScalar() && docker.IsAllowLabel(n.Text()) {
			if text, ok := c.expand(n, c.scope); ok {
				key, value, _ := strings.Cut(text, "=")
				put(out, key, newText(value))
			}
		}
	}
	if len(out.Content) == 0 && out.Tag == "" {
		return nil
	}
	return out
}

// copyValue returns nil for a value that is absent, or needs a variable that is not set.
func (c serviceCopy) copyValue(n yamldoc.Node) *yaml.Node {
	if isReset(n) {
		return tagged(n, newText(""))
	}
	if !n.Exists() {
		return nil
	}
	if text, ok := c.expand(n, c.scope); ok {
		return newText(text)
	}
	return nil
}

func (c serviceCopy) copyList(list yamldoc.Node) *yaml.Node {
	if !list.Exists() {
		return nil
	}
	out := tagged(list, &yaml.Node{Kind: yaml.SequenceNode})
	for _, item := range list.Children() {
		if copied := c.copyValue(item); copied != nil {
			out.Content = append(out.Content, copied)
		}
	}
	return out
}

func (c serviceCopy) copyPorts(list yamldoc.Node, published bool) *yaml.Node {
	if !list.Exists() {
		return nil
	}
	out := &yaml.Node{Kind: yaml.SequenceNode}
	if tagged(list, out); out.Tag == resetTag {
		return out
	}
	for _, item := range list.Items() {
		copied, declared := c.copyPort(item)
		c.ports += len(declared)
		if c.ports > maxPorts {
			item.Failf("the file has more than %d ports once its spans are expanded, which is the limit; split it", maxPorts)
		}
		if item.Failed() {
			break
		}
		for _, p := range declared {
			c.places.entries[keyOf(p, published)] = entry{position: c.ports, source: item.Source()}
		}
		if copied != nil {
			out.Content = append(out.Content, copied)
		}
	}
	return out
}

// copyPort returns an entry for the loader, and the ports that it will make of it.
func (c serviceCopy) copyPort(item yamldoc.Node) (*yaml.Node, []types.ServicePortConfig) {
	if item.IsMap() {
		return c.copyLongPort(item)
	}
	text, ok := c.expand(item, c.scope)
	if !ok {
		return nil, nil
	}
	declared, err := types.ParsePortConfig(text)
	if err != nil {
		item.Failf("port %.80q: %.200v; write [[IP:]HOST:]CONTAINER[/PROTOCOL]", text, err)
	}
	return newText(text), declared
}

func (c serviceCopy) copyLongPort(item yamldoc.Node) (*yaml.Node, []types.ServicePortConfig) {
	out, values := newMap(), map[string]string{}
	for _, field := range item.Entries() {
		switch key := field.Key(); {
		case strings.HasPrefix(key, "x-") || key == "app_protocol" || !field.Exists():
		case key == "target" || key == "published" || key == "host_ip" || key == "protocol" || key == "name" || key == "mode":
			text, ok := c.expand(field, c.scope)
			if !ok {
				return nil, nil
			}
			values[key] = text
			put(out, key, newText(text))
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
