package manifest

import (
	"cmp"
	"path/filepath"
	"strings"

	"github.com/compose-spec/compose-go/v2/types"
	"go.yaml.in/yaml/v3"

	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/yamldoc"
)

// maxPorts limits a file's ports once its spans are expanded, which the loader does one by one.
const maxPorts = yamldoc.MaxNodes / 5

// excerpt is the part of a project that bears on ports, with its variables filled in and
// the files that it refers to brought in. The loader merges only that, so a password that
// is not set does no harm. The loader knows no lines, so the excerpt keeps them.
type excerpt struct {
	Project
	vars fileVariables
	// name is the one that a file gives the project, and swarm the first sign that it is a stack, in words.
	name, swarm string
	// files are merged in their order.
	files  []*yaml.Node
	places map[string]*servicePlaces

	parsed map[string][]yamldoc.Node
	// including are the files that are being read, the outermost first.
	including     []string
	ports, opened int
}

// servicePlaces says where a service and its ports are written.
type servicePlaces struct {
	source  yamldoc.Source
	entries map[portKey]entry
	// bases are the services of other files that it extends.
	bases []yamldoc.Source
	// extends names the service of its own project that it extends.
	extends string
}

// inherit notes where the ports are written that come from a base.
func (places *servicePlaces) inherit(base *servicePlaces) {
	for key, inherited := range base.entries {
		if _, own := places.entries[key]; !own {
			places.entries[key] = entry{source: inherited.source}
		}
	}
}

// entry is an item of ports or expose. An inherited one has position zero.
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

func newExcerpt(paths []string, vars fileVariables) *excerpt {
	e := &excerpt{
		Project: Project{path: absolute(paths[0]), roots: paths}, vars: vars,
		places: map[string]*servicePlaces{}, parsed: map[string][]yamldoc.Node{},
	}
	for _, path := range paths {
		if name := filepath.Base(path); stackName.MatchString(name) {
			e.swarm = "the name " + name
		}
	}
	return e
}

// expand fills in the variables of a value. It reports false, with a warning, if one is not set.
func (e *excerpt) expand(n yamldoc.Node, s scope) (string, bool) {
	text, unset, err := s.vars.expand(n.Text())
	if err != nil {
		n.Failf("%w", err)
	}
	if unset != "" {
		e.warnings = append(e.warnings, model.NotRead.At(n.Source(),
			"variable %s is not set, so %.80q is left out; set it in the environment or in .env, or give --var %[1]s=VALUE", unset, n.Text()))
	}
	return text, err == nil && unset == ""
}

func newMap() *yaml.Node { return &yaml.Node{Kind: yaml.MappingNode} }

// newText returns a value in which the loader finds no variable.
func newText(text string) *yaml.Node {
	return &yaml.Node{Kind: yaml.ScalarNode, Value: strings.ReplaceAll(text, "$", "$$"), Style: yaml.DoubleQuotedStyle}
}

// put adds an entry to a map, unless the value is nil.
func put(parent *yaml.Node, key string, value *yaml.Node) {
	if value != nil {
		parent.Content = append(parent.Content, newText(key), value)
	}
}

// The tags with which a service takes back what it inherits.
const (
	resetTag    = "!reset"
	overrideTag = "!override"
)

func isReset(n yamldoc.Node) bool { return n.Written() && n.YAML().Tag == resetTag }

// tagged gives a copy those tags of its original.
func tagged(original yamldoc.Node, copied *yaml.Node) *yaml.Node {
	if isReset(original) || original.Written() && original.YAML().Tag == overrideTag {
		copied.Tag = original.YAML().Tag
	}
	return copied
}
