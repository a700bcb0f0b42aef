// Package manifest reads workloads from the manifests of any supported
// platform, and tells the format from the content.
package manifest

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/internal/manifest/model"
	compose "github.com/berth/berth/internal/platform/docker/manifest"
	kube "github.com/berth/berth/internal/platform/kube/manifest"
	"github.com/berth/berth/internal/platform/kube/manifest/kustomize"
	marathon "github.com/berth/berth/internal/platform/marathon/manifest"
	nomad "github.com/berth/berth/internal/platform/nomad/manifest"
	"github.com/berth/berth/internal/yamldoc"
)

// The model, so that most callers need only this package.
type (
	Workload = model.Workload
	Service  = model.Service
	Check    = model.Check
	Finding  = model.Finding
)

// Options give values to the variables of Nomad jobs and Compose files.
type Options struct {
	Vars     map[string]string
	VarFiles []string
	// Environ has Compose's variables, and Nomad's as NOMAD_VAR_name.
	Environ []string
}

// Set is what some manifests declare.
type Set struct {
	// Workloads are those that have a port or a service, in the order of the input.
	Workloads []Workload
	// Findings are the readers', those of Workloads included.
	Findings []Finding
	Files    FileCount
}

// FileCount says what became of the files that were looked at.
type FileCount struct {
	// Read counts the manifests that were read.
	Read int `json:"read"`
	// Skipped counts the others: no manifests, excluded, or unreadable.
	Skipped int `json:"skipped"`
}

// Load reads the manifest at path.
func Load(path string, opts Options) (Set, error) {
	data, err := yamldoc.ReadFile(path)
	if err != nil {
		return Set{}, err
	}
	return Read(path, data, opts)
}

// Read reads one manifest. Errors start with name and the line.
func Read(name string, data []byte, opts Options) (Set, error) {
	r, err := NewReader(opts)
	if err != nil {
		return Set{}, err
	}
	if _, err := r.Add(name, data); err != nil {
		return Set{}, err
	}
	return r.Set(), r.CheckVars()
}

// Reader gathers several manifests, which may refer to each other.
type Reader struct {
	vars     *nomad.Variables
	argument compose.Argument
	documents
	order map[string]int // of the files
	// The keys of these are absolute paths. IsPart holds for one argument, and built has each kustomization's files.
	isPart, added map[string]bool
	built         map[string][]string
}

// NewReader reads the files of variables, and returns an empty Reader.
func NewReader(opts Options) (*Reader, error) {
	vars, err := nomad.NewVariables(opts.Vars, opts.VarFiles, opts.Environ)
	if err != nil {
		return nil, err
	}
	return &Reader{
		vars: vars, argument: compose.Argument{Variables: compose.NewVariables(opts.Vars, opts.Environ)},
		order: map[string]int{}, isPart: map[string]bool{}, added: map[string]bool{}, built: map[string][]string{},
	}, nil
}

// Begin starts on another of the user's arguments. What that holds is planned as itself, even if an earlier
// one has used it as a part.
func (r *Reader) Begin(isFolder bool, excludes func(path string) bool) {
	r.argument.Number++
	r.argument.IsFile, r.argument.Excludes = !isFolder, excludes
	clear(r.isPart)
}

func absolute(path string) string {
	path, _ = filepath.Abs(path) // without a working directory, no file is read
	return path
}

// Add reads one file, wholly or not at all, and reports whether it is a manifest.
func (r *Reader) Add(name string, data []byte) (isManifest bool, err error) {
	text, err := yamldoc.Text(name, data)
	if err != nil {
		return false, err
	}
	var found documents
	switch {
	case compose.IsQuadlet(name):
		found.workloads, found.recognized = make([]Workload, 1), 1
		found.workloads[0], found.parts, err = compose.ReadQuadlet(name, text)
	case !nomad.MatchesHCL(text):
		err = yamldoc.Each(name, text, func(doc yamldoc.Node) { found.addDocument(doc, r.argument) })
	case nomad.HasJob(text):
		found.recognized++
		found.workloads, err = nomad.ReadHCL(name, text, r.vars)
	}
	if err != nil {
		return false, blameTemplate(text, err, len(found.compose) > 0)
	}
	r.rank(name)
	r.addProjects(found.compose...)
	r.fragments = append(r.fragments, found.fragments...)
	// Only what Compose makes of a file depends on the argument that has led to it.
	if path := absolute(name); !r.added[path] {
		r.added[path] = r.argument.Number > 0
		r.objects.Merge(found.objects)
		r.workloads = append(r.workloads, found.workloads...)
		r.findings = append(r.findings, found.findings...)
	}
	r.noteParts(found.parts)
	return found.recognized > 0, nil
}

func (r *Reader) rank(file string) {
	if _, ranked := r.order[file]; !ranked {
		r.order[file] = len(r.order)
	}
}

func (r *Reader) noteParts(files []string) {
	for _, file := range files {
		r.rank(file)
		r.isPart[absolute(file)] = true
	}
}

// HasRead reports whether a file was read as a part of another, and means nothing by itself.
func (r *Reader) HasRead(file string) bool {
	return len(r.isPart) > 0 && r.isPart[absolute(file)]
}

// Kustomizations returns those of the files that are kustomizations, and no other's base.
func Kustomizations(paths []string) []string {
	return kustomize.Roots(slices.DeleteFunc(slices.Clone(paths), func(path string) bool { return !kustomize.Is(path) }))
}

// AddKustomization builds one, wholly or not at all. Its objects refer only to each other.
func (r *Reader) AddKustomization(path string) error {
	if files, done := r.built[absolute(path)]; done {
		r.noteParts(files)
		return nil
	}
	var objects kube.Objects
	built, err := kustomize.Build(path, objects.Add)
	if placed, ok := errors.AsType[*yamldoc.Error](err); ok {
		r.noteParts([]string{placed.Source.File})       // read by itself, it would be reported twice
		text, _ := yamldoc.ReadFile(placed.Source.File) // without it, the error stays as it is
		return blameTemplate(text, err, false)
	} else if err != nil {
		return err
	}
	r.built[absolute(path)] = built.Files
	workloads, findings := objects.Link()
	for i := range workloads {
		workloads[i].Build = path
	}
	r.workloads, r.findings = append(r.workloads, workloads...), append(append(r.findings, findings...), built.Warnings...)
	r.noteParts(built.Files)
	return nil
}

// AddFolder reads the Compose project that a folder's .env names, if it names one.
func (r *Reader) AddFolder(dir string) error {
	project, found, err := r.argument.ReadFolder(dir)
	if found {
		r.addProjects(project)
	}
	return err
}

// Layers returns those of one folder's named files that Compose is to merge, if any.
func (r *Reader) Layers(paths []string) []string { return compose.Layers(paths, r.argument.Variables) }

// AddLayers reads Compose files as one project, each laid over those before it.
func (r *Reader) AddLayers(paths []string) error {
	project, err := r.argument.ReadMerged(paths)
	if err == nil {
		r.rank(paths[0])
		r.addProjects(project)
	}
	return err
}

func (r *Reader) addProjects(projects ...compose.Project) {
	r.compose = append(r.compose, projects...)
	for _, project := range projects {
		// One with a usual suffix is still read, since it may be a project itself.
		r.noteParts(slices.DeleteFunc(slices.Clone(project.Files()), func(file string) bool {
			return slices.Contains([]string{".yaml", ".yml", ".json"}, filepath.Ext(file))
		}))
	}
}

// documents gathers what YAML and JSON documents declare.
type documents struct {
	objects   kube.Objects
	compose   []compose.Project
	fragments []compose.Fragment
	workloads []Workload
	findings  []Finding
	// parts are further files that were read for them.
	parts []string
	// recognized counts those in a known format.
	recognized int
}

func (d *documents) addDocument(doc yamldoc.Node, argument compose.Argument) {
	if fragment, is := argument.Fragment(doc); is {
		d.fragments = append(d.fragments, fragment)
	}
	switch {
	case doc.IsScalar():
		doc.Failf("%w", ErrNotManifest)
	case doc.IsMap() && !kube.Matches(doc) && compose.Matches(doc):
		d.compose = append(d.compose, argument.Read(doc)...)
		d.recognized++
	default:
		d.add(doc)
	}
}

func (d *documents) add(n yamldoc.Node) {
	switch {
	case n.IsList():
		for _, item := range n.Items() {
			d.add(item)
		}
	case !n.IsMap():
	case kube.Matches(n):
		d.objects.Add(n)
		d.recognized++
	case nomad.MatchesJSON(n):
		d.workloads = append(d.workloads, nomad.ReadJSON(n)...)
		d.recognized++
	default:
		apps := marathon.Read(n)
		d.workloads = append(d.workloads, apps...)
		d.recognized += len(apps)
		if len(apps) == 0 {
			d.findings = append(d.findings, warnOfPorts(n)...)
		}
	}
}

// CheckVars refuses a value for a variable that no manifest declares, since a
// misspelled name would leave the default in force.
func (r *Reader) CheckVars() error {
	if unused := slices.DeleteFunc(r.vars.Unused(), r.argument.Variables.Used); len(unused) > 0 {
		return fmt.Errorf("--var sets %s, but no Nomad job here declares such a variable, and no Compose file's ports use it; check the spelling", strings.Join(unused, ", "))
	}
	return nil
}

// Set returns what has been read.
func (r *Reader) Set() Set {
	workloads, findings := r.objects.Link()
	services, warnings := compose.Link(r.compose, r.fragments)
	workloads, findings = slices.Concat(workloads, services, r.workloads), slices.Concat(findings, warnings, r.findings)
	for _, w := range workloads {
		r.rank(w.Source.File) // one that was only included
	}
	slices.SortStableFunc(workloads, func(a, b Workload) int {
		return cmp.Or(cmp.Compare(r.order[a.Source.File], r.order[b.Source.File]), cmp.Compare(a.Source.Line, b.Source.Line))
	})
	for _, w := range workloads {
		findings = append(findings, w.Findings...)
	}
	workloads = slices.DeleteFunc(workloads, func(w Workload) bool { return len(w.Ports) == 0 && len(w.Services) == 0 })
	return Set{Workloads: workloads, Findings: findings}
}

// Pick returns the workload of this name, or the only one if name is empty.
// The last part of a name will do, such as a Nomad group's.
func (s Set) Pick(name string) (Workload, error) {
	if len(s.Workloads) == 0 {
		if len(s.Findings) > 0 {
			return Workload{}, s.Findings[0].Source.Errorf("%s", s.Findings[0].Message)
		}
		return Workload{}, errors.New("the manifest declares no workload with ports")
	}
	var names []string
	var exact, partial []Workload
	for _, w := range s.Workloads {
		names = append(names, w.Name)
		if name == "" || w.Name == name {
			exact = append(exact, w)
		} else if path.Base(w.Name) == name || strings.TrimRight(w.Name, "-") == name {
			partial = append(partial, w)
		}
	}
	if len(exact) == 0 {
		exact = partial
	}
	const shown = 20
	choices := strings.Join(names[:min(shown, len(names))], ", ")
	switch len(exact) {
	case 1:
		return exact[0], nil
	case 0:
		return Workload{}, fmt.Errorf("the manifest has no workload %q; choose from %s", name, choices)
	}
	return Workload{}, fmt.Errorf("the manifest has %d workloads that could be meant; choose one with --workload: %s", len(exact), choices)
}
