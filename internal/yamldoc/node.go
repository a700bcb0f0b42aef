package yamldoc

import (
	"encoding"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/berth/berth/api"
)

const (
	nullTag  = "!!null"
	mergeTag = "!!merge"
)

// Node is a value in a document, with aliases and merge keys resolved.
//
// Its accessors return a zero value for a node that is absent or null. On a
// node of the wrong kind they do the same, and note a mistake that [Each]
// returns, so a reader need not check every step. After a mistake, maps and
// lists have nothing to go through.
type Node struct {
	f    *file
	n    *yaml.Node // nil if absent
	line int        // of the key, if there is one; of the parent, if absent
	name string     // what errors call it
}

func (n Node) child(y *yaml.Node, name string) Node {
	return Node{f: n.f, n: resolve(y), line: y.Line, name: name}
}

func resolve(y *yaml.Node) *yaml.Node {
	if y.Kind == yaml.AliasNode {
		return y.Alias
	}
	return y
}

// Source returns where the node is, or where its parent is if it is absent.
func (n Node) Source() Source { return n.f.at(n.line) }

// Key returns the key under which the node stands in its map.
func (n Node) Key() string { return n.name }

// Written reports whether the node is in the file, even as null.
func (n Node) Written() bool { return n.n != nil }

// Exists reports whether the node is in the file and not null.
func (n Node) Exists() bool { return n.n != nil && n.n.Tag != nullTag }

// IsMap reports whether the node is a map.
func (n Node) IsMap() bool { return n.Exists() && n.n.Kind == yaml.MappingNode }

// IsList reports whether the node is a list.
func (n Node) IsList() bool { return n.Exists() && n.n.Kind == yaml.SequenceNode }

// IsScalar reports whether the node is text, a number or a boolean.
func (n Node) IsScalar() bool { return n.Exists() && n.n.Kind == yaml.ScalarNode }

// Failf notes a mistake at the node, unless the file has one already.
func (n Node) Failf(format string, args ...any) {
	if n.f.err == nil {
		n.f.err = n.Source().Errorf(format, args...)
	}
}

// Failed reports whether the file has a mistake, so that reading on is of no use.
func (n Node) Failed() bool { return n.f.err != nil }

// Check notes err, if it is not nil, as a mistake at the node. The Field of
// an [*api.Error], such as "ranges[1].allow[0]", leads further in.
func (n Node) Check(err error) {
	if err == nil {
		return
	}
	if e, ok := errors.AsType[*api.Error](err); ok {
		n = n.locate(e.Field)
	}
	n.Failf("%w", err)
}

func (n Node) locate(field string) Node {
	for _, step := range strings.FieldsFunc(field, func(r rune) bool { return strings.ContainsRune(".[]", r) }) {
		if i, err := strconv.Atoi(step); err == nil && n.IsList() && i >= 0 && i < len(n.n.Content) {
			n = n.child(n.n.Content[i], n.name)
		} else if n.IsMap() && n.Get(step).Written() {
			n = n.Get(step)
		}
	}
	return n
}

func (n Node) is(kind yaml.Kind, want string) bool {
	if !n.Exists() {
		return false
	}
	if n.n.Kind != kind {
		n.Failf("%.80s must be %s, but is %s", n.name, want, n.describe())
	}
	return n.n.Kind == kind
}

func (n Node) describe() string {
	switch {
	case n.IsMap():
		return "a map"
	case n.IsList():
		return "a list"
	}
	return fmt.Sprintf("%.60q", n.n.Value)
}

// Get follows keys through nested maps.
func (n Node) Get(keys ...string) Node {
	for _, key := range keys {
		n = n.get(key)
	}
	return n
}

// Peek is [Node.Get] for a document of unknown shape: a step that is no map is no mistake.
func (n Node) Peek(keys ...string) Node {
	for _, key := range keys {
		if !n.IsMap() {
			return n.Absent()
		}
		n = n.get(key)
	}
	return n
}

func (n Node) get(key string) Node {
	found := Node{f: n.f, line: n.line, name: key}
	if !n.is(yaml.MappingNode, "a map") {
		return found
	}
	for i := 0; i+1 < len(n.n.Content); i += 2 {
		if resolve(n.n.Content[i]).Value == key {
			entry := n.entry(i)
			if found.Written() {
				entry.repeats(found)
			}
			found = entry
		}
	}
	if found.Written() {
		return found
	}
	for _, base := range n.merged() {
		if inherited := base.get(key); inherited.Written() {
			return inherited
		}
	}
	return found
}

func (n Node) entry(i int) Node {
	key := n.n.Content[i]
	entry := n.child(n.n.Content[i+1], resolve(key).Value)
	entry.line = key.Line
	return entry
}

func (n Node) repeats(first Node) {
	n.Failf("key %.80q is given twice, here and on line %d; keep one", n.name, first.line)
}

// merged returns the maps that "<<" brings in, those that win first.
func (n Node) merged() []Node {
	var bases []Node
	for i := 0; i+1 < len(n.n.Content); i += 2 {
		if n.n.Content[i].Tag != mergeTag {
			continue
		}
		switch base := n.entry(i); {
		case bases != nil:
			base.Failf(`"<<" is given twice; write <<: [*first, *second]`)
		case base.IsList():
			bases = base.Items()
		default:
			bases = []Node{base}
		}
	}
	return bases
}

// Entries returns the values of a map in the file's order, merged ones last.
// A key that is given twice is a mistake.
func (n Node) Entries() []Node { return n.entries(true) }

// LastEntries is [Node.Entries] for another system's file. As in those
// systems, the last of a repeated key wins.
func (n Node) LastEntries() []Node { return n.entries(false) }

func (n Node) entries(strict bool) []Node {
	g := gathering{strict: strict, index: map[string]int{}}
	g.add(n)
	return g.all
}

// gathering collects the entries of a map and of those that it merges. They
// share one index, or each entry would be copied once for each level of merging.
type gathering struct {
	strict bool
	all    []Node
	index  map[string]int
}

func (g *gathering) add(n Node) {
	if n.f.err != nil || !n.is(yaml.MappingNode, "a map") {
		return
	}
	own := len(g.all) // earlier entries win over this map's
	for i := 0; i+1 < len(n.n.Content) && n.f.err == nil; i += 2 {
		if n.n.Content[i].Tag == mergeTag {
			continue
		}
		entry := n.entry(i)
		switch at, seen := g.index[entry.name]; {
		case !seen:
			g.index[entry.name] = len(g.all)
			g.all = append(g.all, entry)
		case at < own:
		case g.strict:
			entry.repeats(g.all[at])
		default:
			g.all[at] = entry
		}
	}
	for _, base := range n.merged() {
		g.add(base)
	}
}

// Labels returns the single values among [Node.LastEntries].
func (n Node) Labels() api.Labels {
	var labels api.Labels
	for _, entry := range n.LastEntries() {
		if entry.IsScalar() {
			if labels == nil {
				labels = api.Labels{}
			}
			labels[entry.name] = entry.Text()
		}
	}
	return labels
}

// Only notes a mistake if the map has a key beyond these, and names the nearest.
func (n Node) Only(keys ...string) {
	for _, entry := range n.Entries() {
		if !slices.Contains(keys, entry.name) {
			entry.Failf("unknown key %.80q; did you mean %q? The keys here are %s", entry.name, Nearest(entry.name, keys), strings.Join(keys, ", "))
			return
		}
	}
}

// Items returns the items of a list, null ones too.
func (n Node) Items() []Node {
	if n.f.err != nil || !n.is(yaml.SequenceNode, "a list, in [...] or with a dash before each item") {
		return nil
	}
	items, name := make([]Node, len(n.n.Content)), "an item of "+n.name
	for i, y := range n.n.Content {
		items[i] = n.child(y, name)
	}
	return items
}

// Text returns a single value as it is written.
func (n Node) Text() string {
	if !n.is(yaml.ScalarNode, "a single value") {
		return ""
	}
	return n.n.Value
}

// Word returns a single value in lower case, without spaces around it.
func (n Node) Word() string { return strings.ToLower(strings.TrimSpace(n.Text())) }

// Int returns a whole number, which may be quoted.
func (n Node) Int() int {
	if !n.is(yaml.ScalarNode, "a number") {
		return 0
	}
	text := strings.TrimSpace(n.n.Value)
	if whole, fraction, ok := strings.Cut(text, "."); ok && strings.Trim(fraction, "0") == "" {
		text = whole
	}
	v, err := strconv.Atoi(text)
	if err != nil {
		n.Failf("%.80s must be a whole number, but is %s", n.name, n.describe())
		return 0
	}
	if v > 7 && text[0] == '0' && n.n.Style == 0 {
		n.Failf("%.80s %s is octal to some YAML readers and decimal to others; drop the leading zero", n.name, n.describe())
	}
	return v
}

// Port returns a port number, or zero.
func (n Node) Port() int {
	v := n.Int()
	if v < 0 || v > api.MaxPort {
		n.Failf("%.80s %d is out of bounds: ports go from 1 to %d", n.name, v, api.MaxPort)
		return 0
	}
	return v
}

// Bool returns true or false in any of YAML's spellings.
func (n Node) Bool() bool {
	switch word := n.Word(); {
	case word == "true", word == "yes", word == "on":
		return true
	case n.IsScalar() && word != "false" && word != "no" && word != "off":
		n.Failf("%.80s must be true or false, but is %s", n.name, n.describe())
	}
	return false
}

// Unmarshal reads a single value into v, and leaves v alone if there is none.
func (n Node) Unmarshal(v encoding.TextUnmarshaler) {
	if text := n.Text(); n.IsScalar() {
		if err := v.UnmarshalText([]byte(strings.TrimSpace(text))); err != nil {
			n.Failf("%.80s: %w", n.name, err)
		}
	}
}

// Absent returns a node that has no value, at the place of n.
func (n Node) Absent() Node { return Node{f: n.f, line: n.line, name: n.name} }

// FieldIndex returns the first index in the Field of an [*api.Error]: 2 for
// "ranges[2].ports".
func FieldIndex(err error) (int, bool) {
	e, ok := errors.AsType[*api.Error](err)
	if !ok {
		return 0, false
	}
	_, rest, _ := strings.Cut(e.Field, "[")
	digits, _, _ := strings.Cut(rest, "]")
	i, err := strconv.Atoi(digits)
	return i, err == nil
}

// Abort notes err, which names its own place, unless it is nil or the file has a mistake already.
func (n Node) Abort(err error) {
	if n.f.err == nil {
		n.f.err = err
	}
}
