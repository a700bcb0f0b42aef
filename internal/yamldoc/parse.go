package yamldoc

import (
	"bytes"
	"errors"
	"io"
	"regexp"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// file is what the nodes of one file share.
type file struct {
	name  string
	nodes int
	// marked is the text if some of its bytes were not UTF-8, and else nil.
	marked []byte
	// lineOffset is how many lines come before the parsed text.
	lineOffset int
	// places, if set, has the place of each line, for a tree that comes of several files.
	places []Source
	err    error // the first mistake that a node's accessor met
}

func (f *file) at(line int) Source {
	if f.places != nil {
		return f.places[line]
	}
	return Source{f.name, f.lineOffset + line}
}

// Each calls visit with every document of a YAML or JSON file that is not
// empty. It returns the first syntax error, or the first mistake that visit
// met through a [Node]. One document is in memory at a time.
func Each(name string, data []byte, visit func(Node)) error {
	text, err := Text(name, data)
	if err != nil {
		return err
	}
	f := &file{name: name}
	if bytes.Contains(text, []byte(notUTF8)) {
		f.marked = text
	}
	var next func() (*yaml.Node, error)
	if plain, ok := asJSON(text); ok {
		next = f.jsonDocuments(plain)
	} else {
		next = f.yamlDocuments(text)
	}
	for f.err == nil {
		root, err := next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		if err := f.checkUTF8(root); err != nil {
			return err
		}
		if doc := (Node{f: f}).child(root, "the document"); doc.Exists() {
			visit(doc)
		}
	}
	return f.err
}

func (f *file) yamlDocuments(text []byte) func() (*yaml.Node, error) {
	dec := yaml.NewDecoder(bytes.NewReader(text))
	tooManyAt := exceedsNodes(text)
	return func() (*yaml.Node, error) {
		if tooManyAt > 0 {
			return nil, f.at(tooManyAt).TooMany()
		}
		var doc yaml.Node
		switch err := dec.Decode(&doc); {
		case errors.Is(err, io.EOF):
			return nil, err
		case err != nil:
			return nil, f.syntaxError(err, text)
		}
		return doc.Content[0], f.measure(doc.Content[0], 1)
	}
}

// checkUTF8 refuses the first key or value under n that was not UTF-8.
func (f *file) checkUTF8(n *yaml.Node) error {
	if f.marked == nil {
		return nil
	}
	if strings.Contains(n.Value, notUTF8) {
		// A value's own newlines may be folded or escaped, so the line is found in the text.
		lines := bytes.SplitAfterN(f.marked, []byte("\n"), n.Line)
		return CheckUTF8(f.at(n.Line), string(lines[len(lines)-1]))
	}
	for _, child := range n.Content {
		if err := f.checkUTF8(child); err != nil {
			return err
		}
	}
	return nil
}

// measure walks n as if its aliases were expanded. A cycle ends at MaxDepth.
func (f *file) measure(n *yaml.Node, depth int) error {
	line := n.Line
	if n.Kind == yaml.AliasNode {
		n = n.Alias
	}
	f.nodes += 1 + len(n.Value)/BytesPerNode
	if f.nodes > MaxNodes {
		return f.at(line).TooMany()
	}
	if depth > MaxDepth && n.Kind != yaml.ScalarNode {
		return f.at(line).TooDeep()
	}
	for i, child := range n.Content {
		// Such a line would parse, as a key of the map above its own.
		if n.Kind == yaml.MappingNode && i%2 == 0 && child.Style == 0 && strings.HasPrefix(child.Value, "\u00a0") {
			return f.at(child.Line).Errorf("this line is indented with no-break spaces, as text from a web page is; replace them with plain ones")
		}
		if err := f.measure(child, depth+1); err != nil {
			return err
		}
	}
	return nil
}

// ErrNotYAML is the cause of a syntax error in YAML.
var ErrNotYAML = errors.New("not valid YAML")

var (
	yamlErrorLine     = regexp.MustCompile(`^line (\d+): `)
	placeholderInFlow = regexp.MustCompile(`(\[|[^$]\{)[^\]}]*\$\{`)
)

func (f *file) syntaxError(err error, text []byte) error {
	message, at := strings.TrimPrefix(err.Error(), "yaml: "), f.at(0)
	if m := yamlErrorLine.FindStringSubmatch(message); m != nil {
		at.Line, _ = strconv.Atoi(m[1]) // the pattern admits only digits
		message = message[len(m[0]):]
	}
	switch {
	case strings.Contains(message, "exceeded max depth"):
		return at.TooDeep()
	case strings.Contains(message, "control characters"):
		message += "; remove them, such as the colour codes of text from a terminal"
	case bytes.HasPrefix(bytes.TrimSpace(text), []byte("```")):
		message += "; remove the ``` lines of Markdown around it"
	case bytes.Contains(text, []byte("\u00a0")):
		message += "; the file has no-break spaces, as text from a web page does, so replace them with plain ones"
	case bytes.Contains(text, []byte("\n\t")):
		message += "; indent with spaces, not tabs"
	case bytes.Contains(text, []byte("{{")):
		message += "; if this is a template, render it first"
	case placeholderInFlow.Match(text):
		message += `; inside [...] or {...}, put quotes around "${...}"`
	}
	return at.Errorf("%w: %.300s", ErrNotYAML, message)
}
