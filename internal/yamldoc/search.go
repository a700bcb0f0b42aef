package yamldoc

import "go.yaml.in/yaml/v3"

// Children returns the values of a map or the items of a list, and nothing for
// any other node. It is for documents of unknown shape, so it notes no mistake.
func (n Node) Children() (children []Node) {
	if !n.Exists() {
		return nil
	}
	_ = n.Try(func() { // a merge of something that is no map adds no children
		if n.IsList() {
			children = n.Items()
		} else if n.IsMap() {
			children = n.LastEntries()
		}
	})
	return children
}

// Find returns the first node at or below n that matches, or an absent one. It
// does not look at or into the nodes for which skip, which may be nil, is true.
func (n Node) Find(skip, match func(Node) bool) Node {
	if skip != nil && skip(n) {
		return n.Absent()
	}
	if match(n) {
		return n
	}
	for _, child := range n.Children() {
		if found := child.Find(skip, match); found.Exists() {
			return found
		}
	}
	return n.Absent()
}

// Try calls read, and returns the mistake that it met in place of failing the file with it.
func (n Node) Try(read func()) error {
	if n.f.err != nil {
		return nil
	}
	read()
	err := n.f.err
	n.f.err = nil
	return err
}

// YAML returns the parser's node, which is nil if n is absent.
func (n Node) YAML() *yaml.Node { return n.n }

// Visit calls visit with a tree that the caller has parsed, and returns the
// first mistake that it met. The tree's lines count from the one that at names.
func Visit(at Source, root *yaml.Node, visit func(Node)) error {
	f := &file{name: at.File, lineOffset: at.Line - 1}
	visit(Node{f: f}.child(root, "the document"))
	return f.err
}

// VisitPlaced is [Visit] for a tree that another tool has made of several files.
// The Line of each of its nodes is an index into places.
func VisitPlaced(places []Source, root *yaml.Node, visit func(Node)) error {
	f := &file{places: places}
	if f.err = f.measure(root, 1); f.err == nil {
		visit(Node{f: f}.child(root, "the document"))
	}
	return f.err
}
