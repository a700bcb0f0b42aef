package manifest

import (
	"bytes"
	"errors"
	"regexp"
	"strings"

	"github.com/berth/berth/internal/manifest/model"
	kube "github.com/berth/berth/internal/platform/kube/manifest"
	"github.com/berth/berth/internal/yamldoc"
)

// The errors of a file that is no manifest as it stands.
var (
	ErrTemplate    = errors.New("this is an unrendered template; render it first, and plan the output")
	ErrNotManifest = errors.New("this is not a manifest for Kubernetes, Agones, Nomad, Marathon or Compose")
)

var (
	// templateAction matches those of Go, Jinja, Levant and ERB.
	templateAction = regexp.MustCompile(`\{\{.*\}\}|\{\{-|\{%.*%\}|\[\[[-. $].*\]\]|<%.*%>`)
	// placeholder matches those of envsubst and Terraform.
	placeholder = regexp.MustCompile(`[$%]\{[^}]*\}|\$[A-Z_][A-Z0-9_]*`)
	// nomadVariable starts a placeholder that Nomad itself fills in.
	nomadVariable = regexp.MustCompile(`^\$\{(NOMAD_|meta\.|attr\.|node\.)`)
	quoted        = regexp.MustCompile(`"[^"]*"`)
)

// blameTemplate returns [ErrTemplate] in place of an error that a template's
// syntax has caused. OwnPlaceholders is set for a format that has ${...} itself.
func blameTemplate(text []byte, err error, ownPlaceholders bool) error {
	placed, ok := errors.AsType[*yamldoc.Error](err)
	if !ok {
		return err
	}
	at := placed.Source
	line := lineOf(text, at.Line)
	mark := templateAction.FindString(line)
	// YAML's parser often notices a mistake some lines away from it.
	if i := templateAction.FindIndex(text); mark == "" && i != nil && errors.Is(err, yamldoc.ErrNotYAML) {
		mark, at.Line = string(text[i[0]:i[1]]), 1+bytes.Count(text[:i[0]], []byte("\n"))
	}
	// Within [...] or {...}, a placeholder's braces break the YAML.
	if i := placeholder.FindIndex(text); mark == "" && i != nil && errors.Is(err, yamldoc.ErrNotYAML) && isObjectOnceFilled(text) {
		mark, at.Line = string(text[i[0]:i[1]]), 1+bytes.Count(text[:i[0]], []byte("\n"))
	}
	if mark == "" && !ownPlaceholders {
		mark = placeholder.FindString(quoted.ReplaceAllString(line, ""))
	}
	// In quotes, a placeholder is to blame only if the error is about its text.
	if found := placeholder.FindString(line); mark == "" && !ownPlaceholders && strings.Contains(err.Error(), found) && !nomadVariable.MatchString(found) {
		mark = found
	}
	if mark == "" {
		return err
	}
	return at.Errorf("%.60s: %w", mark, ErrTemplate)
}

// isObjectOnceFilled reports whether text is a Kubernetes manifest once its placeholders have values.
func isObjectOnceFilled(text []byte) (is bool) {
	err := yamldoc.Each("", placeholder.ReplaceAll(text, []byte("1")), func(doc yamldoc.Node) { is = is || doc.IsMap() && kube.Matches(doc) })
	return is && err == nil
}

func lineOf(text []byte, number int) string {
	for line := range bytes.Lines(text) {
		number--
		if number == 0 {
			return string(line)
		}
	}
	return ""
}

// portWords are those with which the platforms declare ports.
var portWords = regexp.MustCompile(`(?im)(host|container)_?port\b|portMappings|portDefinitions|PublishPort|ports\.berth\.dev/|berth_port_|\bport[ \t]+"|^[ \t]*"?ports"?[ \t]*[:{]`)

// MentionsPorts returns the first line of a file that looks as if it declared a port, or zero.
func MentionsPorts(data []byte) int {
	text, _ := yamldoc.Text("", data) // what is not text has no lines
	i := portWords.FindIndex(text)
	if i == nil {
		return kube.ShowsHostPort(text)
	}
	return 1 + bytes.Count(text[:i[0]], []byte("\n"))
}

// formatWords are those of which a manifest has one, even if it has no port.
var formatWords = regexp.MustCompile(`(?m)\b(apiVersion|kind|services|TaskGroups|cmd|container|instances)"?\s*:|^\s*job\s|hostNetwork`)

var formatName = regexp.MustCompile(`(?i)compose|kustomization|marathon|nomad`)

// MayBeManifest reports whether a file that cannot be read may be meant as a manifest.
func MayBeManifest(name string, data []byte) bool {
	text, err := yamldoc.Text("", data)
	return err != nil || formatName.MatchString(name) || formatWords.Match(text) || portWords.Match(text)
}

// warnOfPorts warns if a document of no known format seems to have host ports.
func warnOfPorts(doc yamldoc.Node) []Finding {
	if doc.Peek("ranges").IsList() {
		return nil // a berth.yaml, which -f reads
	}
	if doc.Peek("apiVersion").IsScalar() {
		port := doc.Find(nil, func(n yamldoc.Node) bool { return n.Key() == "containerPort" || n.Key() == "portPolicy" })
		if port.Exists() {
			return []Finding{model.NotRead.At(port.Source(), "this port is not read, since its object has no kind; add that")}
		}
	}
	sign := doc.Find(nil, kube.SuggestsHostPort)
	if !sign.Exists() {
		return nil
	}
	return []Finding{model.NotRead.At(sign.Source(),
		"this looks like a host port, but the document is in no format that Berth reads; plan the manifests that are made from it, or leave it out with --exclude")}
}

// firstWords matches the start of a manifest, after any comments.
var firstWords = regexp.MustCompile(`\A(\s*(#|//|;).*\n|\s*---\s*\n)*\s*((job|variable)\s+"|(locals|variables)\s*\{|(apiVersion|kind|services|version):|\[(Unit|Container|Pod|Kube)\])`)

// BeginsAsManifest reports whether the start of a file of any name is that of a manifest.
func BeginsAsManifest(start []byte) bool {
	text, _ := yamldoc.Text("", start) // what is not text matches nothing
	return firstWords.Match(text)
}

// ChartsHostPort returns the first line of a chart's template or values that shows a host port, or zero.
func ChartsHostPort(data []byte) int {
	text, _ := yamldoc.Text("", data) // what is not text has no lines
	return kube.ShowsHostPort(text)
}
