package plan

import (
	"cmp"
	"errors"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/berth/berth/internal/manifest"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/yamldoc"
)

var (
	// manifestName matches the files that are read.
	manifestName = regexp.MustCompile(`(?i)\.(ya?ml|json|hcl|nomad|container|pod|kube)$`)
	// sourceName matches the files that manifests may be made from: those with
	// a further suffix, templates, programs in configuration languages, and systemd's services.
	sourceName = regexp.MustCompile(`(?i)\.(ya?ml|json|hcl|nomad)[.-]|\.(tpl|tmpl|tftpl|gotmpl|template|j2|jinja2?|erb|jsonnet|libsonnet|cue|tf|service)$`)
	// chartValues matches the files of a Helm chart that its templates are filled from.
	chartValues = regexp.MustCompile(`(?i)values.*\.(ya?ml|json)$`)
)

// walk queues the files under a folder, and counts those that it leaves out.
func (g *gatherer) walk(root string) {
	g.walkBelow(root, "", g.excluded(root, root), g.chartOf(filepath.Clean(root)))
}

// walkBelow is given the chart that the folder is a part of, if any.
func (g *gatherer) walkBelow(root, below string, excludeAll bool, chart string) {
	folder := filepath.Join(root, below)
	entries, err := os.ReadDir(folder)
	if !excludeAll && chart == "" {
		if err = cmp.Or(err, g.reader.AddFolder(folder)); err != nil {
			g.findings = append(g.findings, unreadable(folder, err))
		}
	}
	// A quadlet is read before its folder of drop-ins, by the order of their names.
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), ".") {
			continue
		}
		path, name, chart := filepath.Join(folder, entry.Name()), filepath.Join(below, entry.Name()), chart
		excluded := excludeAll || g.excluded(path, name)
		if chart == "" && !excluded {
			chart = g.chartOf(path)
		}
		if entry.IsDir() {
			g.walkBelow(root, name, excluded, chart)
			continue
		}
		switch g.skip(path); {
		case excluded:
		// Reading a pipe that happens to lie here would never end.
		case isSpecial(path, entry):
			if info, err := os.Stat(path); err == nil && info.IsDir() && !g.named[path] {
				g.notef(model.SkippedFile, yamldoc.Source{File: path}, "this link to a folder is not followed; name it to plan it")
			}
		case chart == "":
			g.queue = append(g.queue, path)
		case !g.named[path]:
			g.warnOfChart(chart, path)
		}
	}
}

func isSpecial(path string, entry os.DirEntry) bool {
	if entry.Type().IsRegular() {
		return false
	}
	info, err := os.Stat(path)
	return err == nil && !info.Mode().IsRegular()
}

// warnOfChart warns, once for a chart, of a file that shows a host port.
func (g *gatherer) warnOfChart(chart, path string) {
	if g.warned[chart] || !manifestName.MatchString(path) && !sourceName.MatchString(path) {
		return
	}
	data, _ := yamldoc.ReadFile(path) // that is for Helm to refuse
	if line := manifest.ChartsHostPort(data); line > 0 {
		g.warned[chart] = true
		g.notef(model.NotRead, yamldoc.Source{File: path, Line: line}, "this chart shows a host port, which is not planned; plan the output of helm template %s, and leave the chart out with --exclude", chart)
	}
}

// chartOf returns the Helm chart of which path is a part that only Helm can
// read, or "", and notes that. The planner drops the repeats of the note.
func (g *gatherer) chartOf(path string) string {
	name, chart := filepath.Base(path), filepath.Dir(path)
	if !slices.Contains([]string{"templates", "charts", "ci"}, name) && !chartValues.MatchString(name) {
		return ""
	}
	if _, err := os.Stat(filepath.Join(chart, "Chart.yaml")); err != nil {
		return ""
	}
	g.notef(model.SkippedTemplate, yamldoc.Source{File: chart}, "this Helm chart's templates and values are skipped; to plan them: helm template %s | berth plan -f berth.yaml -", chart)
	return chart
}

// readFound reads a file that was found in a folder. Nobody has said that it
// is a manifest, so it is no error if it turns out to be something else.
func (g *gatherer) readFound(path string) {
	name := filepath.Base(path)
	isSource := !manifestName.MatchString(name)
	if isSource && !sourceName.MatchString(name) && !manifest.BeginsAsManifest(startOf(path)) {
		return
	}
	data, err := yamldoc.ReadFile(path)
	if isSource {
		g.warnIfPorts(path, data, "files with this suffix are not read; render it if it is a template, and name the result")
		return
	}
	isOther := false
	if err == nil {
		err = g.add(path, path, data)
		isOther = err != nil && !manifest.MayBeManifest(name, data)
	}
	switch {
	case errors.Is(err, manifest.ErrTemplate):
		if !g.warnIfPorts(path, data, "it is an unrendered template; render it first, and plan the output") {
			g.notef(model.SkippedTemplate, yamldoc.Source{File: path}, "this unrendered template is skipped; render it first to plan it")
		}
	case errors.Is(err, manifest.ErrNotManifest):
		g.warnIfPorts(path, data, "one of its documents is only text; remove that")
	case isOther:
		f := unreadable(path, err)
		g.notef(model.SkippedFile, f.Source, "skipped, since it has no sign of being a manifest: %s", f.Message)
	case err != nil:
		g.findings = append(g.findings, unreadable(path, err))
	}
}

// startOf returns enough of a file to tell what it is.
func startOf(path string) []byte {
	file, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer func() { _ = file.Close() }()
	start, _ := io.ReadAll(io.LimitReader(file, 8<<10)) // what could be read will do
	return start
}

// warnIfPorts warns of a file that was not read if it looks as if it had ports, and reports whether it did.
func (g *gatherer) warnIfPorts(path string, data []byte, why string) bool {
	line := manifest.MentionsPorts(data)
	if line > 0 {
		g.notef(model.NotRead, yamldoc.Source{File: path, Line: line}, "this looks like a port, but %s, or leave the file out with --exclude", why)
	}
	return line > 0
}
