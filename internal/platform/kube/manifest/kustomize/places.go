package kustomize

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/berth/berth/internal/yamldoc"
)

// placer gives built objects their files and lines, which kustomize does not keep.
// A value is where its object's file has it. Any other comes of a patch, and is
// where a kustomization, a patch or a replacement's source first has that word.
type placer struct {
	files *files
	// all is what the nodes' lines index. The first stands for the kustomization.
	all []yamldoc.Source
	// objects are those that are written, by file and kind.
	objects map[[2]string][]written
	words   map[string]yamldoc.Source
	// copied are the paths of the fields that replacements take their values from.
	copied []string
}

type written struct {
	yamldoc.Node
	name string
}

var word = regexp.MustCompile(`[\w.=,-]+`)

func newPlacer(f *files, kustomization yamldoc.Source) *placer {
	p := &placer{files: f, all: []yamldoc.Source{kustomization}, objects: map[[2]string][]written{}, words: map[string]yamldoc.Source{}}
	for _, path := range f.read {
		for _, doc := range f.docs[path] {
			p.index(path, doc)
			if !Is(path) {
				continue
			}
			p.noteWords(doc)
			for _, patch := range patchFiles(doc) {
				for _, doc := range f.docs[realPath(patch)] {
					p.noteWords(doc)
				}
			}
		}
	}
	for _, field := range slices.Compact(slices.Sorted(slices.Values(p.copied))) {
		for _, path := range f.read {
			for _, doc := range f.docs[path] {
				p.noteWords(doc.Peek(strings.Split(field, ".")...))
			}
		}
	}
	return p
}

func (p *placer) index(path string, doc yamldoc.Node) {
	kind, name := textAt(doc, "kind"), textAt(doc, "metadata", "name")
	if strings.HasSuffix(kind, "List") {
		for _, item := range doc.Peek("items").Children() {
			p.index(path, item)
		}
	}
	p.objects[[2]string{path, kind}] = append(p.objects[[2]string{path, kind}], written{doc, name})
}

func textAt(n yamldoc.Node, keys ...string) string {
	if n = n.Peek(keys...); n.IsScalar() {
		return n.Text()
	}
	return ""
}

func (p *placer) noteWords(n yamldoc.Node) {
	for _, child := range n.Children() {
		p.noteWords(child)
	}
	if n.Key() == "fieldPath" {
		p.copied = append(p.copied, textAt(n))
	}
	at := n.Source()
	for line := range strings.Lines(textAt(n)) {
		if n.YAML().Style == yaml.LiteralStyle { // a patch within the kustomization
			at.Line++
		}
		for _, w := range word.FindAllString(line, -1) {
			p.words[w] = cmp.Or(p.words[w], at)
		}
	}
}

func field(n *yaml.Node, key string) *yaml.Node {
	for i := 0; n.Kind == yaml.MappingNode && i+1 < len(n.Content); i += 2 {
		if n.Content[i].Value == key {
			return n.Content[i+1]
		}
	}
	return &yaml.Node{}
}

// object places an object that comes of a file, where its name may lack a prefix or a suffix.
func (p *placer) object(built *yaml.Node, path string) {
	name, best := field(field(built, "metadata"), "name").Value, written{}
	for i, w := range p.objects[[2]string{path, field(built, "kind").Value}] {
		if i == 0 || strings.Contains(name, w.name) && (len(w.name) > len(best.name) || !strings.Contains(name, best.name)) {
			best = w
		}
	}
	p.place(built, best.Node, 0)
}

// generated places an object at the generators of the kustomization that has made it.
func (p *placer) generated(built *yaml.Node, path string) {
	at := 0
	for _, doc := range p.files.docs[path] {
		key := strings.ToLower(field(built, "kind").Value) + "generator"
		if list := doc.Find(nil, func(n yamldoc.Node) bool { return strings.ToLower(n.Key()) == key }); list.Exists() {
			at = p.add(list.Source())
		}
	}
	p.place(built, yamldoc.Node{}, at)
}

func (p *placer) add(at yamldoc.Source) int {
	p.all = append(p.all, at)
	return len(p.all) - 1
}

// place sets the lines of a node and those below it. From is its counterpart in the object's file, if it has one.
func (p *placer) place(built *yaml.Node, from yamldoc.Node, parent int) {
	built.Line = parent
	patched, known := p.words[built.Value]
	if built.Kind == yaml.ScalarNode && known && textAt(from) != built.Value {
		built.Line = p.add(patched)
	} else if from.Written() {
		built.Line = p.add(from.Source())
	}
	switch own := built.Line; built.Kind {
	case yaml.SequenceNode:
		items := from.Children()
		for i, item := range built.Content {
			p.place(item, counterpart(item, i, items), own)
		}
	case yaml.MappingNode:
		for i := 0; i+1 < len(built.Content); i += 2 {
			key, value := built.Content[i], built.Content[i+1]
			p.place(value, from.Peek(key.Value), own)
			key.Line = value.Line
			// What is wrong with a port is mended where its host port is set.
			if isPort := key.Value == "hostPort" || key.Value == "nodePort"; isPort && textAt(from, key.Value) != value.Value {
				built.Line = value.Line
			}
		}
	}
}

// counterpart finds an item in the list as it was written, by the keys that kustomize merges by.
func counterpart(built *yaml.Node, position int, items []yamldoc.Node) yamldoc.Node {
	keyed := false
	for _, key := range []string{"name", "containerPort", "port"} {
		if value := field(built, key).Value; value != "" {
			keyed = true
			if i := slices.IndexFunc(items, func(n yamldoc.Node) bool { return textAt(n, key) == value }); i >= 0 {
				return items[i]
			}
		}
	}
	if keyed || position >= len(items) {
		return yamldoc.Node{}
	}
	return items[position]
}
