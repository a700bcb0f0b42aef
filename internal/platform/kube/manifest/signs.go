package manifest

import (
	"bytes"
	"regexp"
	"slices"
	"strings"

	"github.com/berth/berth/internal/yamldoc"
)

// This file says what looks like a host port in documents and text that Berth cannot plan.

var (
	hostPortKey = regexp.MustCompile(`(?i)^(host|node|published)_?ports?$`)
	number      = regexp.MustCompile(`^[1-9]\d*([^\d.]|$)`)
	// portMapping matches an item of Compose's ports.
	portMapping = regexp.MustCompile(`^[^/ ]*[\d}]:\d+`)
	// hostPortLine matches within values, patches or templates.
	hostPortLine = regexp.MustCompile(`(?m)` + strings.Join([]string{
		`\b(hostPort|nodePort|nodePorts\.\w+)"?: *"?([1-9]\d*\s*($|["#,}])|\{\{|\$\{)`,
		`\b(hostNetwork|hostPort\.enabled)"?: *"?true`,
		`^[^#]*[tT]ype"?: *(\{\{.*default +)?["']?NodePort\b`,
		`^/spec/(\S*/)?host(Port|Network)$|path"?: *"?/spec/(\S*/)?host(Port|Network)\b`,
		`\bnetwork_mode"?: *["']?host\b`,
		`^\s*PublishPort=\S`,
	}, "|"))
	// publishingUnit matches a command of systemd's, on one line or several, that gives a container host ports.
	publishingUnit = regexp.MustCompile(`(?m)^[ \t]*Exec\w+=(.|\\\n)*\b(docker|podman)\b(.|\\\n)*\b(run|create)\b(.|\\\n)*\s(-p[= ]?["']?[\d$%\[]|-P\b|--publish|--net(work)?[= ]host)`)
)

// maxTextDepth limits how often text within a document is read as a document itself.
const maxTextDepth = 3

// SuggestsHostPort reports whether an entry of a document of unknown shape,
// such as a chart's values, seems to ask for a host port.
func SuggestsHostPort(n yamldoc.Node) bool { return suggestsHostPort(n, 0) }

// ShowsHostPort returns a line of a text that asks for a host port and is no comment, or zero.
func ShowsHostPort(text []byte) (line int) { return showsHostPort(text, 0) }

func suggestsHostPort(n yamldoc.Node, depth int) bool {
	isTrue := func(n yamldoc.Node) bool { return n.IsScalar() && n.Word() == "true" }
	isNumber := func(n yamldoc.Node) bool { return n.IsScalar() && number.MatchString(n.Text()) }
	key := n.Key()
	switch {
	case strings.EqualFold(key, "hostNetwork"):
		return isTrue(n)
	case hostPortKey.MatchString(key) && n.Peek("enabled").Exists():
		return isTrue(n.Peek("enabled"))
	case hostPortKey.MatchString(key):
		// A map with a type is a schema, whose numbers are limits.
		return isNumber(n) || !n.Peek("type").Exists() && slices.ContainsFunc(n.Children(), isNumber)
	case key == "externalIPs" && n.IsList():
		return len(n.Children()) > 0
	case key == "ports" && n.IsList():
		return n.Find(nil, func(item yamldoc.Node) bool {
			return item.IsScalar() && portMapping.MatchString(item.Text()) || item.Key() == "published" && isNumber(item)
		}).Exists()
	case n.IsMap(): // such as a parameter for Helm
		name, value := n.Peek("name"), n.Peek("value")
		return name.IsScalar() && value.IsScalar() && setsHostPort(name.Text(), value.Text())
	case key == "description" || !n.IsScalar():
		return false
	}
	return setsHostPort(key, n.Text()) || showsHostPort([]byte(n.Text()), depth+1) > 0
}

// setsHostPort is given a key that may be a path with dots.
func setsHostPort(key, value string) bool {
	return !strings.Contains(value, "\n") && showsHostPort([]byte(key+": "+value), maxTextDepth) > 0
}

func showsHostPort(text []byte, depth int) (line int) {
	// Nearly all text has none of these, and needs no closer look.
	if !slices.ContainsFunc([]string{"ort", "ostNetwork", "network_mode", "externalIPs", "Exec"}, func(part string) bool { return bytes.Contains(text, []byte(part)) }) {
		return 0
	}
	for content := range bytes.Lines(text) {
		if line++; hostPortLine.Match(content) && !bytes.HasPrefix(bytes.TrimSpace(content), []byte("#")) {
			return line
		}
	}
	if at := publishingUnit.FindIndex(text); at != nil {
		return 1 + bytes.Count(text[:at[0]], []byte("\n"))
	}
	if line = 0; depth >= maxTextDepth || !bytes.Contains(text, []byte(":")) {
		return 0
	}
	_ = yamldoc.Each("", text, func(doc yamldoc.Node) { // much text is no YAML
		if line > 0 || doc.IsScalar() {
			return
		}
		if sign := doc.Find(nil, func(n yamldoc.Node) bool { return suggestsHostPort(n, depth) }); sign.Exists() {
			line = sign.Source().Line
		}
	})
	return line
}
