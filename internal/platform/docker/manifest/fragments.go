package manifest

import (
	"bytes"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/yamldoc"
)

// Fragment is a Compose file that is written to be laid over another.
type Fragment struct {
	source   yamldoc.Source
	services []string
	argument Argument
}

// isFragment reports whether a file has a service that cannot run as it stands, or takes something back.
func isFragment(doc yamldoc.Node) bool {
	hasTag := func(n yamldoc.Node) bool { return isReset(n) || n.Written() && n.YAML().Tag == overrideTag }
	services := doc.Peek("services")
	return services.IsMap() && (Matches(doc) || hasOnlyComposesKeys(doc)) && slices.ContainsFunc(services.Children(), func(s yamldoc.Node) bool {
		runs := s.Peek("image").Exists() || s.Peek("build").Exists() || s.Peek("provider").Exists()
		return hasTag(s) || s.IsMap() && !s.Peek("extends").Exists() && (!runs || slices.ContainsFunc(s.Children(), hasTag))
	})
}

// Fragment returns a document as a fragment, and reports whether it is one.
func (a Argument) Fragment(doc yamldoc.Node) (Fragment, bool) {
	if !isFragment(doc) {
		return Fragment{}, false
	}
	f := Fragment{source: doc.Source(), argument: a}
	for _, service := range doc.Peek("services").Children() {
		f.services = append(f.services, service.Key())
	}
	return f, true
}

// Layers returns those of one folder's files that are to be merged in their order: its Compose
// files, if the first stands by itself and a later one is meant to lie over it. Else it returns none.
func Layers(paths []string, given *Variables) (layers []string) {
	if len(paths) < 2 {
		return nil
	}
	dir := filepath.Dir(paths[0])
	vars, _ := given.forFolder(dir) // reading a file reports that
	project, merge := filesOf(dir, vars), false
	for _, path := range paths {
		isCompose, fragment := classify(path)
		liesOver := fragment || slices.Index(project, path) > 0
		if isCompose && (len(layers) > 0 || !liesOver) {
			layers, merge = append(layers, path), merge || liesOver
		}
	}
	if !merge {
		return nil
	}
	return layers
}

// classify reports whether a file is Compose's, and whether it is a fragment.
func classify(path string) (isCompose, fragment bool) {
	if !isFile(path) { // a pipe can be read only once
		return false, false
	}
	data, _ := yamldoc.ReadFile(path) // here and below, a file with a mistake is read by itself, which reports it
	text, _ := yamldoc.Text(path, data)
	if !bytes.Contains(text, []byte("services")) && !bytes.Contains(text, []byte("include")) {
		return false, false
	}
	isCompose = true
	err := yamldoc.Each(path, text, func(doc yamldoc.Node) {
		fragment = fragment || isFragment(doc)
		isCompose = isCompose && (Matches(doc) || isFragment(doc))
	})
	return isCompose && err == nil, fragment
}

// warnOfUnmerged warns of each fragment that no project has merged, if it would give a service something that is not planned.
func warnOfUnmerged(projects []Project, fragments []Fragment, planned []model.Workload) (findings []model.Finding) {
	if len(fragments) == 0 {
		return nil
	}
	known, users, isFragment := factsOf(planned...), usersOf(projects), map[string]bool{}
	for _, f := range fragments {
		isFragment[absolute(f.source.File)] = true
	}
	// bases has the first file that defines a service, by its folder and name.
	bases := map[[2]string]string{}
	for _, p := range slices.Backward(projects) {
		for _, w := range p.workloads {
			if !isFragment[p.path] {
				bases[[2]string{filepath.Dir(p.path), w.Name}] = p.roots[0]
			}
		}
	}
	for _, f := range fragments {
		path, base := absolute(f.source.File), f.base(bases)
		if base == "" || absolute(base) == path || len(users[path]) > 0 {
			continue
		}
		merged, _ := f.argument.ReadMerged([]string{base, f.source.File}) // files that cannot be merged are not meant to be
		if i := slices.IndexFunc(merged.workloads, func(w model.Workload) bool { return slices.Contains(f.services, w.Name) && known.lack(w) }); i >= 0 {
			findings = append(findings, model.NotRead.At(f.source,
				"laid over %s, this gives service %q ports or settings that are not planned; name both files (berth plan %[1]s %[3]s), or leave this one out with --exclude",
				base, merged.workloads[i].Name, f.source.File))
		}
	}
	return findings
}

// base returns the file that a fragment most likely lies over, or "": the first of its folder's project, or else one of bases.
func (f Fragment) base(bases map[[2]string]string) string {
	dir := filepath.Dir(f.source.File)
	vars, _ := f.argument.Variables.forFolder(dir) // reading the base reports that
	if paths := f.argument.folderFiles(dir, vars); len(paths) > 0 {
		return paths[0]
	}
	for _, service := range f.services {
		if base := bases[[2]string{absolute(dir), service}]; base != "" {
			return base
		}
	}
	return ""
}

// facts has a text for each thing about some services that a plan's findings depend on.
type facts map[string]bool

func factsOf(workloads ...model.Workload) facts {
	all := facts{}
	for _, w := range workloads {
		for _, p := range w.Ports {
			if p.Policy != api.PolicyNone {
				all[fmt.Sprintln(absolute(filepath.Dir(p.Source.File)), w.Name, max(w.Copies, 1), p.Protocol, p.HostAddress, p.HostPort, p.Size(), p.Within, p.Allow)] = true
			}
		}
		for _, f := range w.Findings {
			all[fmt.Sprintln(absolute(filepath.Dir(f.Source.File)), w.Name, f.Message)] = true
		}
	}
	return all
}

// lack reports whether a workload has a fact that is not among these.
func (known facts) lack(w model.Workload) bool {
	for fact := range factsOf(w) {
		if !known[fact] {
			return true
		}
	}
	return false
}
